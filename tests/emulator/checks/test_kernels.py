"""The checks on whole kernels: nothing in the shipped ones, and something in each broken twin.

test_workloads.py runs every example with the checks on.
"""

import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import maiaray
from maiaray.emulator.checks.checker import Checker
from maiaray.emulator.runtime.pod import Pod
from maiaray.lang import Kernel
from tests.helpers.model_files import edit_json
from tests.helpers.paths import FIXTURES, ROOT
from tests.helpers.run_results import run_clean
from tests.helpers.small_setups import SMALL_CHIP

BROKEN, EXAMPLES = ROOT / "workloads" / "broken", ROOT / "workloads" / "kernels"
NARROW = {"weights": "fp8", "activations": "mxfp8", "kv": "fp8"}
FAULTS = {
    "deadlock": ("deadlock", "tile.dma.copy", "initial=0", "initial=1"),
    "race": ("race", "tile.dma.copy(staged, held", "initial=2", "initial=1"),
    "unwritten_read": ("unwritten-read", "multiply", "accumulate=True", "accumulate=step > 0"),
    "overflow": ("overflow", "products =", "2, 1024", "2, 128"),
}
"""The kind, the line that is blamed, and the edit that mends it."""


def edited(path, old, new):
    source = path.read_text(encoding="utf-8")
    assert old in source
    Path(path.name).write_text(source.replace(old, new), encoding="utf-8")
    return path.name


@pytest.mark.parametrize("name", sorted(path.stem for path in BROKEN.glob("*.py")))
def test_a_broken_example_exits_with_1_and_its_fix_works(name):
    path, (kind, blamed, wrong, right) = BROKEN / f"{name}.py", FAULTS[name]
    (finding,) = maiaray.run(path).findings
    assert (finding.kind, Path(finding.file).name) == (kind, path.name)
    assert blamed in path.read_text(encoding="utf-8").splitlines()[finding.line - 1]
    command = [sys.executable, "-m", "maiaray", "run", path, "--actors", "none"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (1, f"{finding}\n")
    run_clean(edited(path, wrong, right))


def test_the_manual_quotes_the_broken_examples():
    manual = (ROOT / "docs/reference/checks.md").read_text(encoding="utf-8")

    def without_times(text):
        return re.sub(r"[\d.]+ [nu]s\b| +", " ", text)

    for name in FAULTS:
        (finding,) = maiaray.run(BROKEN / f"{name}.py").findings
        assert without_times(finding.message) in without_times(manual)


@pytest.mark.parametrize("semaphore", ["arrived", "free", "loaded", "summed", "returned"])
def test_the_explicit_example_races_without_any_one_wait(semaphore):
    twin = edited(EXAMPLES / "double_buffer_explicit.py", f"wait={semaphore}", "wait=[]")
    assert "race" in {each.kind for each in maiaray.run(twin, values=False).findings}


@pytest.mark.parametrize(
    ("name", "implied"),
    [("vector_add", None), ("double_buffered_multiply", 0), ("multiply_and_send", 1)],
)
def test_an_example_races_without_its_inferred_waits_on_any_one_buffer(name, implied, monkeypatch):
    """But for one that is filled just before another, by the same queue."""
    original, dropped = Kernel.build, []

    def build(kernel):
        program = original(kernel)
        inferred = [n for n, each in enumerate(program.semaphores) if each.inferred]
        dropped[:] = [program.semaphores[n].name for n in inferred[turn:]]
        instructions = tuple(
            each._replace(waits=tuple(w for w in each.waits if w.semaphores != inferred[turn]))
            for each in program.instructions
        )
        return replace(program, instructions=instructions)

    monkeypatch.setattr(Kernel, "build", build)
    turn = 0
    while turn == 0 or len(dropped) > 1:
        findings = maiaray.run(EXAMPLES / f"{name}.py", values=False, detail="summary").findings
        races = any(each.message.startswith(f"Race on `{dropped[0]}`") for each in findings)
        assert races == (turn != implied), dropped[0]
        turn += 1
    assert turn > 1


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("llama-tied", {}),
        ("llama-biased", {"tp": 2, "micro_batches": 2}),
        ("gpt-oss", {"ep": 2, "micro_batches": 2}),
        ("deepseek-v3", {"ep": 2, "redundant_experts": 2}),
        ("llama-biased", {"tp": 2, "micro_batches": 2, **NARROW}),
        ("gpt-oss", {"ep": 2, **NARROW, "kv": "mxfp4"}),
        ("gpt-oss", {"cp": 2, "chunk_tokens": 37, "micro_batches": 2}),
        (
            "deepseek-v3",
            {"cp": 2, "tp": 2, "chunk_tokens": 37, "kv": "fp8", "random_weights": True},
        ),
        (
            "deepseek-v3",
            {"speculate": 2, "draft": "mtp", "random_weights": True, "max_new_tokens": 4},
        ),
    ],
)
def test_nothing_races_in_a_models_steps(model, layout, monkeypatch):
    launch, found = Pod.launch, []

    def checked(pod, programs, arguments, loaders, reads):
        (program,) = set(programs)
        # Whole pages and a step's most rows are moved, though only some have been written.
        filled = [each.name for each in program.buffers if each.level == 0]
        checker = Checker(program, system.chip, len(programs), filled, ())
        outcome = launch(pod, programs, arguments, loaders, reads, checker.observe)
        found.append(checker.findings())
        return outcome

    monkeypatch.setattr(Pod, "launch", checked)
    system = maiaray.load_system("maia200", SMALL_CHIP)
    options = {"system": system, "actors": "none", "detail": "instructions", "max_new_tokens": 2}
    source = FIXTURES / model
    if layout.keys() >= {"cp", "tp"}:
        # Equal shards, so that all chips run one program.
        source = edit_json(Path(shutil.copy(source / "config.json", "even.json")), vocab_size=150)
    maiaray.generate(source, prompt_tokens=[[1] * 40, [2], [3, 4, 5]], **options | layout)
    assert len(found) >= 2
    assert not any(found)
