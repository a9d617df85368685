"""Every example kernel is right on every chip, and shows what it sets out to show."""

import re

import pytest

import maiaray
from tests.helpers.paths import ROOT
from tests.helpers.run_results import read_rows

WORKLOADS = ROOT / "workloads"
KERNELS = WORKLOADS / "kernels"
NAMES = sorted(path.stem for path in KERNELS.glob("*.py"))


def run(name: str, system: str = "maia200", **arguments: object) -> maiaray.KernelRun:
    result = maiaray.run(KERNELS / f"{name}.py", arguments, system=system)
    assert result.findings == ()
    assert result.correct
    return result


def instructions(result: maiaray.KernelRun, **wanted: object) -> list[dict]:
    """Those that did work, and match."""
    rows = read_rows(result.run_dir, "instructions")
    worked = (row for row in rows if row["cycles"] or row["size_bytes"])
    return [row for row in worked if wanted.items() <= row.items()]


def moved_bytes(result: maiaray.KernelRun, **wanted: object) -> int:
    return sum(row["size_bytes"] for row in instructions(result, **wanted))


def overlapping(these: list[dict], those: list[dict]) -> int:
    """How many of `these` run at some time when one of `those` does."""
    return sum(
        any(a["start_ps"] < b["end_ps"] and b["start_ps"] < a["end_ps"] for b in those)
        for a in these
    )


@pytest.mark.parametrize("system", ["maia100", "maia200", "maia300"])
@pytest.mark.parametrize("name", NAMES)
def test_an_example_is_right(name: str, system: str) -> None:
    run(name, system)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("vector_add", {"length": 1}),
        ("convolution", {"height": 11, "width": 1}),
        ("flash_attention", {"heads": 5, "tokens": 257}),
        ("tutorial_multiply", {"height": 97, "width": 301, "step": 513, "operand_depth": 3}),
    ],
)
def test_an_example_takes_awkward_sizes(name: str, arguments: dict[str, int]) -> None:
    run(name, **arguments)


def test_the_readme_lists_every_example() -> None:
    listed = re.findall(r"\]\(kernels/(\w+)\.py\)", (WORKLOADS / "README.md").read_text())
    assert sorted(listed) == NAMES


def test_vector_add_moves_each_number_once() -> None:
    assert run("vector_add", length=200_003).hbm_bytes == 3 * 200_003 * 4


@pytest.mark.parametrize(("depth", "hidden"), [(1, 0), (2, 7)])
def test_a_second_slot_hides_every_load_but_the_first(depth: int, hidden: int) -> None:
    result = run("double_buffered_multiply", steps=8, depth=depth)
    copies = instructions(result, level="tile", opcode="copy")
    assert overlapping(instructions(result, opcode="multiply"), copies) == hidden


def test_mxfp4_weights_take_17_bytes_for_64() -> None:
    wide, narrow = run("mxfp4_multiply", dtype="bf16"), run("mxfp4_multiply")
    assert wide.hbm_bytes - narrow.hbm_bytes == 4096 * 1024 // 32 * (64 - 17)
    assert narrow.peak_flops_per_s == pytest.approx(8 * wide.peak_flops_per_s)
    assert narrow.time_s < wide.time_s


@pytest.mark.parametrize("kept", [4, 8])
def test_sparse_weights_save_traffic_and_no_arithmetic(kept: int) -> None:
    dense, thinned = run("sparse_multiply", kept=16), run("sparse_multiply", kept=kept)
    saved_bytes = 4096 * 1024 // 16 * (32 - (2 + 2 * kept))
    assert dense.hbm_bytes - thinned.hbm_bytes == saved_bytes
    assert (
        moved_bytes(dense, level="cluster") - moved_bytes(thinned, level="cluster") == saved_bytes
    )
    dense_cycles, thinned_cycles = (
        sum(row["cycles"] for row in instructions(each, opcode="multiply"))
        for each in (dense, thinned)
    )
    assert dense_cycles == thinned_cycles > 0
    assert thinned.time_s < dense.time_s


def test_the_convolution_reads_each_pixel_from_hbm_once() -> None:
    pixels, filter_bytes, clusters = 8 * 20 * 9, 64 * 3 * 3 * 32 * 2, 4
    result = run("convolution", height=20, width=9)
    assert result.hbm_bytes == pixels * (32 * 2 + 64 * 4) + clusters * filter_bytes


def test_flash_attention_keeps_its_scores_out_of_hbm() -> None:
    """The first 640 queries see three blocks of 256 keys, and the others all five."""
    rows = 2 * 1280 + 2 * (3 + 5) * 256
    assert run("flash_attention", heads=1, tokens=1280).hbm_bytes == rows * 128 * 2


def test_routing_alone_changes_what_moves_and_how_long_it_takes() -> None:
    even, skewed = run("expert_dispatch"), run("expert_dispatch", favoured=1)
    assert even.hbm_bytes - skewed.hbm_bytes == 7 * 256 * 256 * 2
    assert skewed.time_by_operation_s["experts"] > 1.5 * even.time_by_operation_s["experts"]
    multiplies = instructions(skewed, operation="experts", opcode="multiply")
    assert len(multiplies) == 1024 // 32
    assert {row["unit"] for row in multiplies} == set(range(10))


def test_sends_overlap_the_multiply() -> None:
    result = run("multiply_and_send")
    assert result.network_bytes == 2 * 8192 * 256 * 2
    for chip in range(2):
        sends = instructions(result, chip=chip, opcode="send")
        multiplies = instructions(result, chip=chip, opcode="multiply")
        assert overlapping(multiplies, sends) > len(multiplies) / 2
    assert result.time_s < run("multiply_and_send", depth=1).time_s
