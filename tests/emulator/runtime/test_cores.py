"""Actors that outnumber the cores are scheduled as batch work, and only while they run."""

import os
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from maiaray.emulator.runtime import cores
from maiaray.emulator.runtime.cores import batch_scheduling, core_for_each

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Linux's scheduling policies")


def in_a_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def policies(crowded):
    """Its own and a new thread's inside, then its own afterwards."""
    with batch_scheduling(crowded):
        inside = os.sched_getscheduler(0), in_a_thread(os.sched_getscheduler, 0)
    return (*inside, os.sched_getscheduler(0))


@pytest.fixture(autouse=True)
def ordinary_policy():
    if os.sched_getscheduler(0) != os.SCHED_OTHER:
        pytest.skip("the tests were started under another policy")


@pytest.fixture
def confine(monkeypatch, tmp_path):
    """To four of a machine's cores, and to cgroups with these files."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1, 8, 9})
    monkeypatch.setattr(cores, "_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(cores, "_CGROUPS", tmp_path)

    def confine(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    return confine


V1 = {"membership": "4:memory:/docker/a\n2:cpu,cpuacct:/docker/a", "cpu/cpu.cfs_period_us": 100}
V2 = {"membership": "0::/pod/job"}


@pytest.mark.parametrize(
    ("files", "count"),
    [
        ({}, 4),
        (V2 | {"pod/job/cpu.max": "max 100000"}, 4),
        (V2 | {"pod/job/cpu.max": "max 100000", "pod/cpu.max": "150000 100000"}, 2),
        (V2 | {"cpu.max": "1600000 100000"}, 4),
        (V1 | {"cpu/cpu.cfs_quota_us": -1}, 4),
        (V1 | {"cpu/cpu.cfs_quota_us": 50}, 1),
    ],
)
def test_cores_are_those_of_the_affinity_and_the_quota(confine, files, count):
    confine(files)
    assert cores.usable_cores() == count


@pytest.mark.parametrize(
    "files", [V2 | {"pod/memory.max": 5000}, V1 | {"memory/docker/a/memory.limit_in_bytes": 5000}]
)
def test_memory_is_within_the_containers_limit(confine, files):
    assert cores.usable_memory_bytes(free=False) > 5000
    confine(files)
    assert [cores.usable_memory_bytes(free) for free in (False, True)] == [5000, 5000]


def test_only_more_actors_than_cores_are_crowded(confine):
    assert [core_for_each(actors) for actors in (1, 4, 5)] == [True, True, False]


def test_a_crowded_actor_and_its_threads_wait_their_turn():
    assert policies(True) == (os.SCHED_BATCH, os.SCHED_BATCH, os.SCHED_OTHER)
    assert policies(False) == (os.SCHED_OTHER,) * 3


def test_a_policy_that_the_user_chose_stays():
    def idle():
        os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        return policies(True)

    assert in_a_thread(idle) == (os.SCHED_IDLE,) * 3


def test_a_sandbox_that_refuses_the_policy_stops_nothing(monkeypatch):
    def refuse(*_):
        raise PermissionError

    monkeypatch.setattr(os, "sched_setscheduler", refuse)
    assert policies(True) == (os.SCHED_OTHER,) * 3
