"""Generation across three hosts: the driver on a head with no CPUs, and a tray on each worker."""

import itertools
import json
import shutil
import subprocess
import time
from collections.abc import Iterator
from dataclasses import dataclass

import pytest

from tests.helpers.network_namespaces import (
    HANG_S,
    WORK,
    Host,
    hosts,
    install_checkout,
    obstacle,
    rejoin_ray,
    start_ray,
    wait_until,
)
from tests.helpers.paths import ROOT

pytestmark = pytest.mark.slow

MAIARAY = ("python", "-m", "maiaray")
# The prompts are long so that their KV outweighs all else that a worker sends.
PROMPTS = [",".join(str(step * place % 131) for place in range(400)) for step in range(1, 9)]
GENERATE = (
    *(*MAIARAY, "generate", "checkpoint", "--max-new-tokens=4", "--detail=summary", "--json"),
    *("--prefill=tp=2", "--decode=tp=2,first-chip=4"),
    *(f"--prompt-tokens={prompt}" for prompt in PROMPTS),
)
ON_TWO_ACTORS = (*GENERATE, "--actors=2")


@dataclass(frozen=True)
class Cluster:
    head: Host
    workers: tuple[Host, ...]
    address: str

    def start(self, *command: str) -> subprocess.Popen[str]:
        return self.head.start(*command, f"--address={self.address}")

    def run(self, *command: str) -> str:
        return self.head.run(*command, f"--address={self.address}")

    def sent_bytes(self) -> dict[tuple[Host, Host], int]:
        pairs = itertools.permutations((self.head, *self.workers), 2)
        return {(host, peer): host.sent_bytes(peer) for host, peer in pairs}

    def holder(self, result: dict, chip: int) -> Host:
        (node,) = [actor["node"] for actor in result["actors"] if chip in actor["chips"]]
        return next(worker for worker in self.workers if worker.address == node)


@pytest.fixture(scope="module")
def started() -> Iterator[Cluster]:
    if reason := obstacle():
        pytest.skip(reason)
    with hosts("head", "one", "two") as (head, *workers):
        for host in (head, *workers):
            install_checkout(host)
        shutil.copytree(ROOT / "tests/fixtures/qwen3", head.path(f"{WORK}/checkpoint"))
        yield Cluster(head, tuple(workers), start_ray(head, *workers))


@pytest.fixture(scope="module")
def unplugged() -> list[Host]:
    return []


@pytest.fixture
def cluster(started: Cluster, unplugged: list[Host]) -> Cluster:
    """With every host in it again, if an earlier test lost one."""
    while unplugged:
        rejoin_ray(unplugged.pop(), started.head)
    return started


@pytest.fixture(scope="module")
def expected(started: Cluster) -> dict:
    return json.loads(started.head.run(*GENERATE, "--actors=none"))


def answer(result: dict) -> tuple:
    return [sequence["tokens"] for sequence in result["sequences"]], result["digest"]


def actors_on(host: Host) -> list[str]:
    """Ray gives a worker the name of the class or task that it runs."""
    rays_own = ("ray::IDLE", "ray::DashboardAgent", "ray::RuntimeEnvAgent")
    lines = host.command_lines()
    return [line for line in lines if line.startswith("ray::") and not line.startswith(rays_own)]


def assert_no_actors(*living: Host) -> None:
    wait_until(lambda: not any(map(actors_on, living)), "the actors to end", limit_s=10)


def unplug_decoder(cluster: Cluster, command: subprocess.Popen[str], kv_bytes: int) -> Host:
    """Wait for a quarter of the KV to reach a host, and cut that host off."""
    before = cluster.sent_bytes()

    def receivers() -> list[Host]:
        assert command.poll() is None, command.communicate()
        gained = {pair: sent - before[pair] for pair, sent in cluster.sent_bytes().items()}
        pairs = itertools.permutations(cluster.workers)
        return [to for by, to in pairs if gained[by, to] - gained[to, by] > kv_bytes / 4]

    (decoder,) = wait_until(receivers, "the KV to flow")
    decoder.set_link("down")
    assert all(map(actors_on, cluster.workers))
    return decoder


def test_the_kv_goes_from_host_to_host_past_the_driver(cluster: Cluster, expected: dict) -> None:
    before = cluster.sent_bytes()
    result = json.loads(cluster.run(*ON_TWO_ACTORS))
    sent = {pair: total - before[pair] for pair, total in cluster.sent_bytes().items()}

    assert answer(result) == answer(expected)
    prefiller, decoder = cluster.holder(result, 0), cluster.holder(result, 4)
    assert prefiller != decoder
    kv_bytes = result["kv_transfer_bytes"]
    assert kv_bytes == expected["kv_transfer_bytes"] > 10**6
    assert sent[prefiller, decoder] > kv_bytes
    # Keeping in step costs about as much each way, so that cannot account for it.
    assert sent[decoder, prefiller] < kv_bytes / 2
    assert sent[prefiller, cluster.head] < kv_bytes / 2
    assert_no_actors(cluster.head, *cluster.workers)


def test_a_pod_serves_two_runs_with_the_same_actors(cluster: Cluster, expected: dict) -> None:
    cluster.run(*MAIARAY, "pod", "up", "kept", "--actors=2")
    try:
        first, second = (json.loads(cluster.run(*GENERATE, "--pod=kept")) for _ in range(2))
        assert all(map(actors_on, cluster.workers))
    finally:
        cluster.run(*MAIARAY, "pod", "down", "kept")
    assert answer(first) == answer(second) == answer(expected)
    assert first["actors"] == second["actors"]
    assert cluster.holder(first, 0) != cluster.holder(first, 4)
    assert_no_actors(cluster.head, *cluster.workers)


def test_a_host_with_other_source_is_named(cluster: Cluster) -> None:
    same, other = cluster.workers
    source = other.path("/opt/checkout/maiaray/emulator/chip/costs.py")
    original = source.read_text()
    source.write_text(f"{original}\nALTERED = True\n")
    try:
        command = cluster.start(*ON_TWO_ACTORS)
        _, errors = command.communicate(timeout=HANG_S)
    finally:
        source.write_text(original)
    assert command.returncode == 2
    assert other.address in errors
    assert same.address not in errors
    assert_no_actors(cluster.head, *cluster.workers)


def test_a_lost_host_ends_the_command_naming_its_chips(
    cluster: Cluster, expected: dict, unplugged: list[Host]
) -> None:
    command = cluster.start(*ON_TWO_ACTORS)
    unplugged.append(unplug_decoder(cluster, command, expected["kv_transfer_bytes"]))
    lost_at = time.monotonic()
    _, errors = command.communicate(timeout=HANG_S)
    assert time.monotonic() - lost_at < 30
    assert command.returncode == 3
    assert "chip 4, 5" in errors
    assert "chip 0" not in errors
    assert_no_actors(*{cluster.head, *cluster.workers} - {*unplugged})


def test_a_retry_on_what_is_left_gives_the_same_digest(
    cluster: Cluster, expected: dict, unplugged: list[Host]
) -> None:
    command = cluster.start(*ON_TWO_ACTORS, "--retries=1")
    unplugged.append(unplug_decoder(cluster, command, expected["kv_transfer_bytes"]))
    output, errors = command.communicate(timeout=HANG_S)
    assert command.returncode == 0, errors
    result = json.loads(output)
    assert answer(result) == answer(expected)
    (survivor,) = {*cluster.workers} - {*unplugged}
    assert {actor["node"] for actor in result["actors"]} == {survivor.address}
    assert_no_actors(cluster.head, survivor)


def test_a_transport_and_a_replay_reach_hosts_without_their_files(cluster: Cluster) -> None:
    own = cluster.head.path(f"{WORK}/own")
    shutil.copytree(ROOT / "workloads/replays", own)
    shutil.copy(ROOT / "workloads/transports/delay.py", own / "beside.py")
    (own / "control.py").write_text("import beside\nclass Own(beside.TargetDelay): pass\n")
    replay = (*MAIARAY, "replay", "own/training", "--chips=0,4,48,52", "--json")
    replay += ("--background=own/shuffle.csv", "--transport=own/control.py")

    result = json.loads(cluster.run(*replay, "--actors=2"))
    assert len({actor["node"] for actor in result["actors"]}) == 2
    assert result["digest"] == json.loads(cluster.head.run(*replay, "--actors=none"))["digest"]
