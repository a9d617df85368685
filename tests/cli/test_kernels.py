"""The `run` and `gemm` commands."""

import json
import re
from pathlib import Path

import pytest

KERNEL = """\
import numpy as np
from maiaray.lang import Kernel, fp32

def build(system, first=4.0, expected=2.0, rows=1):
    print("building")
    kernel = Kernel(system)
    staged, held = kernel.cluster.buffer(2, fp32), kernel.tile.buffer((rows, 2), fp32, "held")
    out, n = kernel.output("out", 2, fp32), kernel.parameter("n", 0, 2)
    kernel.cluster.dma.copy(kernel.input("x", [first, 9], fp32), staged)
    kernel.tile.dma.copy(staged, held[0])
    for _ in kernel.loop(n):
        kernel.tile.vector.run(lambda x: x.sqrt(), held, held)
        kernel.watch(held)
    kernel.tile.dma.copy(held[0], staged)
    kernel.cluster.dma.copy(staged, out)
    kernel.expect(out, [expected, 3])
    return kernel
"""
FILES = {
    "root.py": KERNEL,
    "root.txt": KERNEL,
    "empty.py": "from maiaray.lang import Kernel as build",
    "nothing.py": "",
    "none.py": "def build(system): pass",
    "syntax.py": "\ndef build(system)",
    "raises.py": "def build(system):\n    return 1 / 0",
    "exits.py": "raise SystemExit(0)",
}
ONE_TILE = ("--set", "chip.clusters=1", "--set", "chip.tiles_per_cluster=1")
ROOT = ("run", "root.py", *ONE_TILE, "--arg", "n=1")


@pytest.fixture(autouse=True)
def _files(_work_in_tmp_path):
    for name, text in FILES.items():
        Path(name).write_text(text)


def test_run_as_json_keeps_the_files_prints_apart(call):
    status, output, errors = call(*ROOT, "--json")
    data = json.loads(output)
    assert (status, errors) == (0, "building\n")
    assert (data["correct"], data["finished"], data["findings"]) == (True, True, [])
    assert data["hbm_bytes"] == 16
    assert data["energy_j"] == pytest.approx(sum(data["energy_by_part_j"].values()))
    timed = json.loads(call(*ROOT, "--no-values", "--json")[1])
    assert (timed["correct"], timed["digest"]) == (None, data["digest"])


def test_run_for_people(call):
    status, output, _ = call(*ROOT)
    assert status == 0
    for line in (
        r"Result +matches the reference; no problem found",
        r"Time +[\d.]+ us, of which 12 us is the launch",
        r"Limit +the launch: .*",
        r"Energy +[\d.]+ J at 150 W a chip: static 100%.*",
        r"held on chip 0, cluster 0, tile 0, at [\d.]+ us:\n\[\[2\. 3\.\]\]",
    ):
        assert re.search(f"^{line}$", output, re.MULTILINE), line


@pytest.mark.parametrize("flags", [(), ("--set", "control.launch=0")])
def test_a_kernel_may_do_nothing(call, flags):
    status, output, errors = call("run", "empty.py", *flags)
    assert (status, errors) == (0, "")
    assert "not compared with a reference" in output


@pytest.mark.parametrize("as_json", [False, True])
@pytest.mark.parametrize(
    ("flags", "kind", "line"),
    [
        (["--arg", "expected=2.5"], "wrong-result", 16),
        (["--arg", "first=-1", "--stop-at-nan"], "nan", 12),
        (["--arg", "rows=1000000"], "overflow", 7),
        (["--arg", "rows=0"], "out-of-bounds", 10),
        (["--arg", "rows={[]: 1}"], "invalid", 7),
    ],
)
def test_a_finding_gives_status_1_and_the_users_line(call, flags, kind, line, as_json):
    status, output, errors = call(*ROOT, *flags, *["--json"] * as_json)
    assert status == 1
    assert f"root.py:{line}" in errors
    if as_json:
        (finding,) = json.loads(output)["findings"]
        assert (finding["kind"], finding["file"], finding["line"]) == (kind, "root.py", line)
    else:
        assert "1 problem found" in output


def test_assembly_runs_nothing(call):
    status, output, _ = call("run", "root.py", "--assembly")
    assert status == 0
    assert re.search(r"vector processor: vector .* ; root.py:12$", output, re.MULTILINE)
    assert json.loads(call("run", "root.py", "--assembly", "--json")[1]) == {"assembly": output}
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "missing.py"], "no file missing.py"),
        (["run", "."], "no file"),
        (["run", "root.txt"], "end in .py"),
        (["run", "nothing.py"], "no function build"),
        (["run", "none.py"], "returns NoneType"),
        (["run", "syntax.py"], "syntax.py:2: SyntaxError"),
        (["run", "raises.py"], "raises.py:2: ZeroDivisionError"),
        (["run", "exits.py"], "exits.py:1: SystemExit"),
        (["run", "root.py"], r"\bn\b"),
        ([*ROOT, "--arg", "n=3"], "0 to 2"),
        ([*ROOT, "--arg", "n=one"], "0 to 2"),
        ([*ROOT, "--arg", "n"], "NAME=VALUE"),
        ([*ROOT, "--arg", "m=1"], r"\bm\b"),
        ([*ROOT, "--arg", "m=1", "--assembly"], "named 'm'"),
        ([*ROOT, "--no-values", "--stop-at-nan"], "no NaN to stop at"),
        ([*ROOT, "--profile", "decod"], "Did you mean `decode`"),
        ([*ROOT, "--detail", "all"], "--detail takes"),
        (["gemm", "1", "1", "16777217"], "K takes a whole number"),
        (["gemm", "1", "1", "1", "--dtype", "bf16_8of16"], "--dtype takes"),
        (["gemm", "1", "1", "1", "--values", "--seed", "-1"], "--seed takes"),
        (["gemm", "64", "64", "64", "--set", "tile.sram_capacity=16B"], "tile.sram"),
        (["gemm", "1", "1", "1", "--actors", "many"], "--actors takes"),
    ],
)
def test_bad_input_gives_status_2_and_no_run(call, arguments, message):
    status, output, errors = call(*arguments)
    assert (status, output) == (2, "")
    assert re.search(message, errors), errors
    assert not Path("runs").exists()


def test_gemm_for_people_in_the_decode_profile(call):
    status, output, errors = call("gemm", "8192", "8192", "8192", "--profile", "decode")
    assert (status, errors) == (0, "")
    rate, share = re.search(r"([\d.]+) TFLOP/s, ([\d.]+)% of peak", output).groups()
    assert float(rate) / float(share) * 100 == pytest.approx(0.7 * 1268, rel=0.002)
    assert re.search("^Limit +the tensor unit$", output, re.MULTILINE)
