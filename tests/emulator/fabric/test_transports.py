"""Users' congestion control and path choice."""

import importlib
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maiaray
from maiaray import InputError
from maiaray.api.files.user_code import load_scheme
from tests.helpers.paths import FIXTURES, ROOT

EXAMPLES = ROOT / "workloads" / "transports"
TINY = FIXTURES / "qwen3"
MARKS = EXAMPLES / "marks.py"
SINGLE = ["fabric.train_packets=1"]
INCAST = {"chips": "0,4-11", "size": "1MiB"}


def links(result, column):
    return maiaray.open_run(result.run_dir).table("links")[column].to_pylist()


@pytest.mark.parametrize(
    ("overrides", "faults"),
    [([], []), (SINGLE, []), ([], ["loss=0.01", "link-down=4:rack0@5us..1ms"])],
)
def test_our_own_scheme_as_a_users_classes_gives_the_same_digest(overrides, faults):
    options = {"chips": "0,4-9,48-51", "size": "2MiB", "overrides": overrides, "faults": faults}
    built_in = maiaray.traffic("incast", **options)
    assert maiaray.traffic("incast", transport=MARKS, **options).digest == built_in.digest
    assert built_in.retransmits if faults else sum(links(built_in, "marks"))


@settings(max_examples=12)
@given(
    chips=st.lists(st.integers(0, 99), min_size=2, max_size=6, unique=True),
    size=st.integers(1, 1 << 20),
    pattern=st.sampled_from(["incast", "permutation"]),
    faults=st.sampled_from([[], ["loss=0.03"]]),
    kept=st.sampled_from([slice(0, 1), slice(1, 2), slice(0, 2)]),
    seed=st.integers(0, 9),
)
def test_either_half_of_it_does_in_any_traffic(chips, size, pattern, faults, kept, seed):
    overrides = [*SINGLE, "switch.mark=8KiB"]
    options = {"chips": chips, "size": size, "faults": faults, "overrides": overrides, "seed": seed}
    own = maiaray.traffic(pattern, transport=list(load_scheme(MARKS))[kept], **options)
    assert own.digest == maiaray.traffic(pattern, **options).digest


def test_the_delay_example_keeps_the_queue_short():
    options = {"chips": 33, "size": "4MiB"}
    built_in = maiaray.traffic("incast", **options)
    delay = maiaray.traffic("incast", transport=EXAMPLES / "delay.py", **options)
    assert max(links(delay, "mean_queued_bytes")) < max(links(built_in, "mean_queued_bytes")) / 2
    assert delay.time_s < 1.1 * built_in.time_s


def test_one_path_for_each_flow_loses_to_spraying():
    options = {"chips": "0-11,48-59", "size": "2MiB", "overrides": SINGLE}
    one_path = maiaray.traffic("permutation", transport=EXAMPLES / "one_path.py", **options)
    assert one_path.time_s > 1.2 * maiaray.traffic("permutation", **options).time_s


class TwoPackets(maiaray.CongestionControl):
    def __init__(self, flow):
        super().__init__(flow)
        self.window_bytes = 2 * flow.packet_bytes


def test_a_fixed_window_sends_that_much_in_a_round_trip():
    result = maiaray.traffic("flow", chips="0,4", size=200 * 4096, transport=TwoPackets)
    trips_ps = maiaray.open_run(result.run_dir).table("flows")["round_trip_ps"].to_numpy()
    assert result.time_s * 1e12 == pytest.approx(100 * trips_ps.mean(), rel=0.03)


def test_a_scheme_sees_what_the_trace_shows():
    acks, losses, flows = [], [], []

    class Listener(maiaray.PathChoice):
        def __init__(self, flow):
            self.own = flow.chip == 4
            flows.extend([flow] * self.own)
            self.count = 0

        def entropy(self, plane):
            self.count += 1
            return self.count

        def acknowledged(self, ack):
            acks.extend([ack] * self.own)

        def timed_out(self, loss):
            losses.extend([loss] * self.own)

    options = {"faults": "loss=0.02", "detail": "packets", "overrides": "switch.mark=1KiB"}
    Path("rival.csv").write_text("source,target,size\n" + "52,48,8MiB\n56,48,8MiB\n" * 2)
    options["background"] = "rival.csv"
    result = maiaray.traffic("flow", chips="4,48", size="1MiB", transport=Listener, **options)
    (flow,) = flows
    assert (flow.chip, flow.peer, flow.switched, flow.bytes_per_s) == (4, 48, True, 400 * 10**9)
    packets = maiaray.open_run(result.run_dir).table("packets").to_pylist()
    data = [each for each in packets if each["kind"] == "data" and each["chip"] == 4]
    lost = {divmod(each["entropy"], 65536) for each in data if each["arrived_ps"] is None}
    assert lost
    assert lost <= {(each.plane, each.entropy) for each in losses}
    marked = {each["entropy"] % 65536 for each in data if each["marked"]}
    assert marked
    assert all(ack.marked == (ack.entropy in marked) for ack in acks)
    first = {each["entropy"] % 65536: each for each in data if each["link"].startswith("4:")}
    for ack in acks:
        assert first[ack.entropy]["link"].startswith(f"4:rack0-plane{ack.plane}")
        assert 0 <= first[ack.entropy]["sent_ps"] - (ack.now_ps - ack.round_trip_ps) < 10**6


COMMANDS = {
    "traffic": ("traffic", "flow", "--chips=0,4", "--size=256KiB"),
    "collective": ("collective", "all-gather", "--chips=0,4", "--size=256KiB"),
    "run": ("run", "workloads/kernels/multiply_and_send.py", "--fault=loss=1e-9", "--no-values"),
    "estimate": (
        "estimate",
        str(TINY),
        "--phase=prefill",
        "--context=128",
        "--tp=2",
        "--first-chip=3",
    ),
    "generate": (
        *("generate", str(TINY), "--prompt-tokens=" + "1," * 99, "--max-new-tokens=1"),
        *("--tp=2", "--first-chip=3", "--actors=none"),
    ),
    "replay": ("replay", "workloads/replays/relay.cm"),
}
ONE_PACKET = """import maiaray

class OnePacket(maiaray.CongestionControl):
    def __init__(self, flow):
        print("a flow")
        self.window_bytes = 0
"""


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_that_sends_takes_it(call, command):
    Path("slow.py").write_text(ONE_PACKET)
    _, plain, _ = call(*COMMANDS[command], "--json")
    status, slow, errors = call(*COMMANDS[command], "--json", "--transport", "slow.py")
    assert (status, errors.splitlines()[0]) == (0, "a flow")
    assert json.loads(slow)["time_s"] > json.loads(plain)["time_s"]


def test_a_workload_file_finds_it_beside_itself():
    Path("own").mkdir()
    Path("own/slow.py").write_text(ONE_PACKET)
    keys = "command: traffic\npattern: flow\nchips: 0,4\nsize: 64KiB\ntransport: slow.py\n"
    Path("own/flow.yaml").write_text(keys)
    direct = maiaray.traffic("flow", chips="0,4", size="64KiB", transport="own/slow.py")
    assert maiaray.run("own/flow.yaml").digest == direct.digest
    assert '"transport": "OnePacket"' in Path(direct.run_dir, "run.json").read_text()


def test_a_path_choice_that_trains_pass_over_is_pointed_out(call):
    _, _, errors = call(*COMMANDS["traffic"], f"--transport={MARKS}")
    assert "ReuseUnmarked is never asked" in errors
    assert call(*COMMANDS["traffic"], f"--transport={MARKS}", "--set", *SINGLE)[2] == ""


CONTROL, PATHS = (
    f"import maiaray\nclass Own(maiaray.{b}):\n" for b in ("CongestionControl", "PathChoice")
)
FAILS = CONTROL + "    def acknowledged(self, ack):\n        ack.rtt\n"


@pytest.mark.parametrize(
    ("code", "message"),
    [
        (FAILS, "own.py:4: AttributeError: 'Acknowledgement' object has no attribute 'rtt'"),
        (CONTROL + "    def acknowledged(self): pass\n", "own.py:3: TypeError: Own.acknowledged()"),
        (CONTROL + "    def __init__(self, flow):\n        exit(2)\n", "own.py:4: SystemExit"),
        (CONTROL + "    def __init__(self, flow): pass\n", "own.py:3: Own.__init__ leaves window_"),
        (
            CONTROL + "    def acknowledged(self, ack): self.window_bytes = float('nan')\n",
            "own.py:3: Own.acknowledged leaves window_bytes at nan",
        ),
        (
            PATHS + "    def entropy(self, plane): return 1 << 16\n",
            "own.py:3: Own.entropy returns 65536",
        ),
        (PATHS + "    def lead(self, plane): pass\n", "own.py:3: Own.lead returns None"),
        (CONTROL + "    def on_ack(self, ack): pass\n", "Own changes nothing"),
        (CONTROL + "    def f(:\n", "own.py:3: SyntaxError"),
        (FAILS + "class Other(Own): pass\n", "it has Own, Other."),
        ("import maiaray\n", "must define a subclass of maiaray.CongestionControl"),
    ],
)
def test_a_mistake_is_shown_at_its_own_line(call, code, message):
    Path("own.py").write_text(code)
    status, output, errors = call(*COMMANDS["traffic"], "--transport=own.py", "--set", *SINGLE)
    assert (status, output, len(errors.splitlines())) == (2, "", 1)
    assert message in errors


def test_actors_get_the_code_without_its_files(shared_ray):
    Path("gone").mkdir()
    shutil.copy(EXAMPLES / "delay.py", "gone/delay_beside.py")
    shutil.copy(EXAMPLES / "one_path.py", "gone/paths_beside.py")
    Path("gone/own.py").write_text(
        "import delay_beside\nfrom paths_beside import OnePath\n"
        "class Control(delay_beside.TargetDelay): pass\nclass Paths(OnePath): pass\n"
    )
    options = {"transport": list(load_scheme("gone/own.py")), "faults": "loss=0.001", **INCAST}
    shutil.rmtree("gone")
    here = maiaray.traffic("incast", **options)
    assert maiaray.traffic("incast", actors=2, **options).digest == here.digest
    assert here.digest != maiaray.traffic("incast", faults="loss=0.001", **INCAST).digest


@pytest.mark.slow
def test_so_do_classes_from_a_package_of_the_users(shared_ray, monkeypatch):
    Path("own_package").mkdir()
    Path("own_package/__init__.py").touch()
    shutil.copy(EXAMPLES / "delay.py", "own_package")
    monkeypatch.syspath_prepend(Path.cwd())
    options = {"transport": importlib.import_module("own_package.delay").TargetDelay, **INCAST}
    Path("own_package/delay.py").unlink()
    here = maiaray.traffic("incast", **options)
    assert maiaray.traffic("incast", actors=1, **options).digest == here.digest


@pytest.mark.slow
def test_what_cannot_travel_is_named(shared_ray):
    Path("own.py").write_text(
        "import threading\nLOCK = threading.Lock()\n" + FAILS.replace("ack.rtt", "LOCK")
    )
    with pytest.raises(InputError, match=r"own.py: Own cannot be sent to the actors: .*lock"):
        maiaray.traffic("incast", actors=1, transport="own.py", **INCAST)


@pytest.mark.slow
def test_a_package_that_the_actors_lack_is_named(shared_ray, monkeypatch):
    Path("elsewhere").mkdir()
    Path("elsewhere/only_here.py").touch()
    monkeypatch.syspath_prepend("elsewhere")
    Path("own.py").write_text("import only_here\n" + FAILS.replace("ack.rtt", "only_here"))
    with pytest.raises(maiaray.HostError, match=r"^Your code imports only_here, [^\n]*$"):
        maiaray.traffic("incast", actors=1, transport="own.py", **INCAST)


def test_a_mistake_on_an_actor_is_shown_at_its_own_line(shared_ray):
    Path("own.py").write_text(FAILS)
    with pytest.raises(InputError, match=r"^\S*own.py:4: AttributeError: [^\n]*$"):
        maiaray.traffic("incast", actors=2, transport="own.py", **INCAST)
