"""The figures of limits.md are the code's, and past them a refusal takes little of anything."""

import gzip
import json
import os
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

import maiaray
from maiaray.emulator.fabric.plan import FabricPlan
from maiaray.emulator.runtime import work_limits
from maiaray.emulator.runtime.replay_graph import Invocation
from maiaray.errors import InputError
from maiaray.lang import Kernel, int32, minimum
from maiaray.replays import chakra_files
from maiaray.systems.units import SIZE, parse_quantity
from tests.helpers import chakra_writer as kit
from tests.helpers.paths import ROOT
from tests.helpers.small_setups import SMALL_CHIP

FIGURES = {
    "Instructions in a launch": "emulator.runtime.work_limits.MOST_INSTRUCTIONS",
    "Packets in a launch": "emulator.runtime.work_limits.MOST_PACKETS",
    "Chips and switches in a pod": "systems.limits._MAX_NODES",
    "Chips that all send to all": "replays.programs.MOST_MESH_CHIPS",
    "A round's packets for one actor": "emulator.runtime.wire.MOST_BYTES",
    "A system file": "systems.files._LIMIT_BYTES",
    "Systems that extend each other": "systems.files._MAX_EXTENDS_DEPTH",
    "A workload file": "api.files.workload._LIMIT_BYTES",
    "Nesting depth of YAML": "inputs.yaml_tree._MAX_DEPTH",
    "Keys and values of YAML": "inputs.yaml_tree._MAX_NODES",
    "Characters in those keys and values": "inputs.yaml_tree._MAX_LETTERS",
    "A config.json": "inputs.json_fields._CONFIG_LIMIT_BYTES",
    "A model's other JSON files": "inputs.json_fields._LIMIT_BYTES",
    "Nesting depth of JSON": "inputs.json_fields._MOST_DEPTH",
    "A Python file": "inputs.user_code._LIMIT_BYTES",
    "A request log": "serving.workload.logs.reader.MOST_BYTES",
    "A line of a log": "serving.workload.logs.reader.LONGEST_LINE_BYTES",
    "Lines of a log": "serving.workload.logs.reader.MOST_LINES",
    "Requests": "serving.workload.requests.MOST_REQUESTS",
    "Tokens in a request's length": "serving.workload.requests.MOST_TOKENS",
    "Years from the first request to the last": "serving.workload.logs.times.LONGEST_YEARS",
    "A file of measurements": "studies.measurements.reader._LIMIT_BYTES",
    "Lines of their table": "studies.measurements.csv_files._MOST_LINES",
    "Characters in a line of that table": "studies.measurements.csv_files._LONGEST_LINE",
    "Measurements": "studies.measurements.reader._MOST_ROWS",
    "A file of flows": "replays.reader._MOST_TEXT_BYTES",
    "Lines of flows": "replays.reader._MOST_LINES",
    "Characters in a line of flows": "replays.reader._LONGEST_LINE",
    "Flows": "replays.flows.MOST_FLOWS",
    "Trigger signals between flows": "replays.flows._MOST_SIGNALS",
    "A Chakra file": "replays.chakra_files._MOST_FILE_BYTES",
    "A node in it": "replays.chakra_files._MOST_NODE_BYTES",
    "Nodes of all ranks": "replays.workload.MOST_NODES",
    "Their dependencies": "replays.chakra_files._MOST_DEPENDENCIES",
    "Collectives that differ in operation, size or wiring": "replays.graph_builder._MOST_PROGRAMS",
}


def test_the_page_has_the_codes_figures():
    page = (ROOT / "docs/reference/limits.md").read_text(encoding="utf-8")
    stated = {
        name: parse_quantity(figure.replace(",", "").replace("10^", "1e"), SIZE)
        for name, figure in re.findall(r"(?m)^\| (.+?) \| (\d.*?) \|$", page)
    }
    places = {name: f"maiaray.{place}".rpartition(".") for name, place in FIGURES.items()}
    assert stated == {name: getattr(import_module(m), key) for name, (m, _, key) in places.items()}


def bomb(start, piece):
    """Of 8 GiB."""
    return gzip.compress(start) + gzip.compress(piece * (2**22 // len(piece))) * 2**11


def kernel_file(loops):
    return (
        "from maiaray.lang import Kernel\ndef build(system):\n    k = Kernel(system)\n"
        f"    {loops}\n        k.tile.vector.sync()\n    return k\n"
    )


SYSTEM = "format: 1\nextends: maia200\n"
LOG = '{"input_tokens": 1, "output_tokens": 1}\n'
DEEP = "[" * 10**5 + "]" * 10**5
ALIASES = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12))
TOWER = "a0: &a0 x\n" + "".join(f"a{n + 1}: &a{n + 1} [[[[*a{n}]]]]\n" for n in range(50))
SERVE = "serve llama-3.1-8b --requests"
VAST = "--set hbm.capacity=1PB"
SINGLY = "--set fabric.train_packets=1"
CASES = {
    # A command, what its last word holds (a number is a sparse file's size), and the message.
    "system-size": ("system a.yaml", 2**33, "larger than the limit"),
    "system-endless": ("system /dev/zero", None, "larger than the limit"),
    "system-depth": ("system b.yaml", f"{SYSTEM}hbm: {DEEP}", "line 3: nested more than"),
    "system-chips": (
        "system --set pod.racks=4096 --set switch.ports=65536 maia200",
        None,
        "the most is",
    ),
    "aliases": ("run c.yaml", ALIASES, "values, with aliases expanded"),
    "aliases-depth": ("run d.yaml", TOWER, "line 5: nested more than"),
    "aliases-text": (
        "run e.yaml",
        f"command: system\ndescription: &a {'x' * 300_000}\nset: {{a: [{'*a,' * 19_000}]}}",
        "line 3: more than .* letters",
    ),
    "workload-size": ("run f.yaml", 2**33, "larger than the limit"),
    "pool-spaces": (
        "run g.yaml",
        f'command: estimate\nmodel: llama-3.1-8b\ndecode: tp=1\nprefill: "tp=1{";" * 300_000}x"',
        "is not a whole number",
    ),
    "config-size": ("estimate a.json", 2**26, "larger than the limit"),
    "config-depth": ("estimate b.json", f'{{"a": {DEEP}}}', "nested more than"),
    "config-some-depth": ("estimate c.json", '{"a":' * 65 + "1" + "}" * 65, "nested more than"),
    "python-size": ("run a.py", 2**33, "larger than the limit"),
    "python-depth": ("run b.py", f"x = {DEEP}", "b.py:1: SyntaxError"),
    "log-size": (f"{SERVE} a.csv", 2**33, "larger than the limit"),
    "log-depth": (f"{SERVE} a.jsonl", f'{{"a": {DEEP}}}\n{LOG}', "line 1: too deep"),
    "log-late-depth": (
        f"{SERVE} b.jsonl",
        f'{LOG * 5000}{{"input_tokens": {DEEP}}}\n',
        "line 5001: too deep",
    ),
    "log-bomb": (f"{SERVE} a.gz", lambda: bomb(b"", LOG.encode()), "times its size"),
    "measurements-lines": ("validate --measurements b.csv", ",\n" * 4_000_000, "lines"),
    "measurements-header": (
        "validate --measurements c.csv",
        "dtype,m,n,k,time_us" + ",x" * 10**6,
        "line 1: is longer than",
    ),
    "flows-bomb": ("replay b.gz", lambda: bomb(b"src,dst,size\n", b"0,1,1\n"), "larger than"),
    "flows-lines": ("replay d.csv", "\n" * 2**24, "lines"),
    "flows-line": ("replay e.csv", "src,dst,size\n" + "," * 2**24, "line 2: is longer than"),
    "flows-cell": ("replay f.csv", f'src,dst,size\n0,1,"{"1" * 130_000}x\nx"', "not a number"),
    "flows-packets": (f"replay {SINGLY} g.csv", "src,dst,size\n" + "0,1,200GB\n" * 3000, "packets"),
    "chakra-bomb": ("replay a.et.gz", lambda: bomb(b"", b"\0"), "times its size"),
    "chakra-node": ("replay b.et", lambda: kit.varint(2**25) + bytes(2**25), "a node is larger"),
    "chips": ("traffic flow --size 1 --chips 0-999999999", None, "no chip 6144"),
    "loop": ("run c.py", kernel_file("for _ in k.loop(10**15):"), "instructions"),
    "loop-parameter": (
        "run --arg n=1000000000000000 d.py",
        kernel_file("for _ in k.loop(k.parameter('n', 0, 2**60)):"),
        "instructions",
    ),
    "gemm": ("gemm 16777216 16777216 16777216", None, "does not fit"),
    "gemm-that-fits": (f"gemm 4194303 4194301 4194305 {VAST}", None, "instructions"),
    "flow": (f"traffic flow --chips 2 --size 1PB {SINGLY}", None, "does not fit"),
    "flow-that-fits": (f"traffic flow --chips 2 --size 490TB {SINGLY} {VAST}", None, "packets"),
    "lossy": ("traffic permutation --chips 6144 --size 99GB --fault loss=0.01", None, "packets"),
    "sweep": (
        f"collective all-reduce --chips 6144 --size 8GiB:48GiB --factor 6 {SINGLY}",
        None,
        "packets",
    ),
}
CAPPED = """
import contextlib, io, json, resource, sys
resource.setrlimit(resource.RLIMIT_CPU, (40, 40))
if sys.platform == "linux":
    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from maiaray.cli.main import main
for name, words in json.load(sys.stdin).items():
    sys.argv = ["maiaray", *words]
    with contextlib.redirect_stderr(io.StringIO()) as message:
        try:
            main()
        except SystemExit as end:
            print(json.dumps([name, end.code, message.getvalue()]), flush=True)
"""


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """All in one process, since its start takes longer than most refusals."""
    folder, commands = tmp_path_factory.mktemp("limits"), {}
    for name, (command, content, _) in CASES.items():
        words = command.split()
        commands[name] = words + ["--actors=none"] * (words[0] not in ("system", "run"))
        if content is not None:
            with (folder / words[-1]).open("wb") as file:
                if isinstance(content, int):
                    file.truncate(content)
                else:
                    file.write(content() if callable(content) else content.encode())
    lean = {"OPENBLAS_NUM_THREADS": "1", "ARROW_DEFAULT_MEMORY_POOL": "system"}
    done = subprocess.run(
        [sys.executable, "-c", CAPPED],
        input=json.dumps(commands),
        capture_output=True,
        text=True,
        cwd=folder,
        env=os.environ | lean | {"PYTHONPATH": str(ROOT)},
        check=False,
    )
    assert done.returncode == 0, done.stdout[-500:] + done.stderr
    assert not (folder / "runs").exists()
    return {name: rest for name, *rest in map(json.loads, done.stdout.splitlines())}


@pytest.mark.parametrize("name", CASES)
def test_a_refusal_takes_little_memory_and_time(outcomes, name):
    status, message = outcomes[name]
    assert (status, len(message) < 1000) == (2, True), message[:1000]
    assert re.search(CASES[name][2], " ".join(message.split()))


def test_dependencies_are_counted_as_they_are_read(monkeypatch):
    monkeypatch.setattr(chakra_files, "_MOST_DEPENDENCIES", 2)
    nodes = [kit.node(n, kit.COMPUTE, after=range(1, n)) for n in range(1, 4)]
    with pytest.raises(InputError, match="more than 2 dependencies"):
        maiaray.replay(kit.write_trace(Path("t"), [nodes]))


def loaded(kernel, value):
    return kernel.load(kernel.input("count", [value], int32, control=True)[0], 0, 2**31 - 1)


def nest(outer, inner):
    kernel = Kernel(maiaray.load_system(overrides=SMALL_CHIP))
    for index in kernel.loop(outer(kernel)):
        for _ in kernel.loop(inner(kernel, index)):
            kernel.tile.vector.sync()
    return kernel


@pytest.mark.parametrize(
    ("outer", "inner", "arguments"),
    [
        (lambda k: k.parameter("n", 0, 2**60), lambda k, i: 2, {"n": 3}),
        (lambda k: loaded(k, 0), lambda k, i: 10**15, {}),
        (lambda k: 3, lambda k, i: 10**15 * (loaded(k, 7) == i), {}),
    ],
    ids=["parameter", "loaded", "condition"],
)
def test_a_loose_bound_refuses_nothing(outer, inner, arguments):
    assert maiaray.run(nest(outer, inner), arguments, actors="none").finished


@pytest.mark.parametrize(
    ("inner", "turns"),
    [
        (lambda k, i: 100, 4 * 100 * 100),
        (lambda k, i: i, 4 * sum(range(100))),
        (lambda k, i: minimum(99 - i, 50), 4 * sum(min(i, 50) for i in range(100))),
        (lambda k, i: 100 * (k.tile.index == 0) * (k.cluster.index == 0), 100 * 100),
    ],
    ids=["even", "triangle", "ragged", "one-tile"],
)
def test_what_counts_is_at_most_the_real_work_and_a_good_part_of_it(monkeypatch, inner, turns):
    kernel = nest(lambda k: 100, inner)
    launch = FabricPlan(kernel.system, [0]), 1, [Invocation(kernel.build(), {})]
    # A turn is an instruction and the loop's end, and each of four tiles starts each loop.
    monkeypatch.setattr(work_limits, "MOST_INSTRUCTIONS", 2 * turns + 4 * (1 + 2 * 100))
    work_limits.require_feasible(*launch)
    monkeypatch.setattr(work_limits, "MOST_INSTRUCTIONS", turns // 4)
    with pytest.raises(InputError, match="would issue more than"):
        work_limits.require_feasible(*launch)
