"""The example kernels and the manual's code do what they say."""

import re
import runpy
from pathlib import Path

import numpy as np
import pytest

import maiaray

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "workloads" / "kernels"
EXPLICIT = EXAMPLES / "double_buffer_explicit.py"
EXPECTED = {
    "scale_rows.py": lambda source: source / 2,
    EXPLICIT.name: lambda source: np.sqrt(source).sum(0),
}


def is_correct(path: Path, system: str | maiaray.System = "maia200") -> bool:
    example = runpy.run_path(str(path))
    target = maiaray.run(example["build"](system), checks=False).outputs["target"]
    return np.allclose(target, EXPECTED[path.name](example["SOURCE"]))


@pytest.mark.parametrize("name", EXPECTED)
def test_an_example_runs_as_a_script(name: str, capsys: pytest.CaptureFixture[str]) -> None:
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")
    assert capsys.readouterr().out.startswith("correct: True")


@pytest.mark.parametrize("name", EXPECTED)
@pytest.mark.parametrize(("clusters", "tiles"), [(1, 1), (3, 7)])
def test_an_example_suits_any_layout(name: str, clusters: int, tiles: int) -> None:
    layout = {"chip.clusters": clusters, "chip.tiles_per_cluster": tiles}
    assert is_correct(EXAMPLES / name, maiaray.load_system("maia200", layout))


@pytest.mark.parametrize("semaphore", ["arrived", "free", "loaded", "summed", "returned"])
def test_the_explicit_example_needs_every_wait(semaphore: str, tmp_path: Path) -> None:
    racy = tmp_path / EXPLICIT.name
    racy.write_text(EXPLICIT.read_text().replace(f"wait={semaphore}", "wait=[]"))
    assert not is_correct(racy)


@pytest.mark.parametrize(
    ("page", "least_blocks"),
    [
        ("kernels.md", 6),
        ("engines.md", 3),
        ("operators.md", 2),
        ("collectives.md", 3),
        ("extending.md", 4),
        ("transports.md", 1),
        ("replay.md", 2),
    ],
)
def test_the_manuals_code_runs(page: str, least_blocks: int) -> None:
    run_manual(page, least_blocks)


def run_manual(page: str, least_blocks: int) -> None:
    """Its blocks form one script. Blank lines stand for the prose, so line numbers are true."""
    manual = ROOT / "docs" / page
    text = manual.read_text(encoding="utf-8")
    blocks = list(re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE))
    assert len(blocks) >= least_blocks
    names: dict[str, object] = {}
    for block in blocks:
        code = "\n" * text.count("\n", 0, block.start(1)) + block[1]
        exec(compile(code, str(manual), "exec"), names)
