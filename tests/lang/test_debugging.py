"""References, watches, stopping at a NaN, and programs as text."""

import inspect
import re

import numpy as np
import pytest

import maiaray
from maiaray import InputError, ProgramError
from maiaray.lang import Kernel, bf16, fp32, int32, mxfp4
from tests.helpers.round_chip import LAUNCH, load_tile, round_kernel, store_tile
from tests.helpers.run_results import fatal_finding, run_clean

SIX_TILES = round_kernel({"chip.clusters": 2, "chip.tiles_per_cluster": 3}).system


def next_line():
    return inspect.currentframe().f_back.f_lineno + 1


def echo(values, dtype=fp32, chips=1):
    kernel = Kernel(round_kernel().system, chips=chips)
    source = kernel.input("x", values, dtype, per_chip=chips > 1)
    out = kernel.output("out", source.shape, dtype)
    kernel.device.dma.copy(source, out)
    return kernel, out


@pytest.mark.parametrize(
    ("values", "dtype", "reference", "tolerances", "correct"),
    [
        ([100, 0], fp32, [100, 0.99], {}, True),
        ([100, 0], fp32, [100, 1.01], {}, False),
        ([1000, 0], int32, [1000, 1], {}, False),
        ([100, 0], fp32, [100, 0.5], {"rtol": 0.1}, False),
        ([100, 1], fp32, [109, 1], {"rtol": 0.1}, True),
        ([100, 1], fp32, [100, 4], {"atol": 3}, True),
        ([np.nan, np.inf, 1], fp32, [np.nan, np.inf, 1], {}, True),
        ([np.inf, 1], fp32, [np.inf, 2], {}, False),
        ([np.nan, 1], fp32, [0, 1], {"atol": 1e30}, False),
    ],
)
def test_a_reference_is_compared_within_its_tolerance(
    values, dtype, reference, tolerances, correct
):
    kernel, out = echo(values, dtype)
    kernel.expect(out, reference, **tolerances)
    result = maiaray.run(kernel)
    assert (result.correct, len(result.findings)) == (correct, not correct)


def test_a_wrong_result_names_its_worst_value_and_the_line_of_the_reference():
    kernel, out = echo([[1, 2], [3, 4]], chips=2)
    line = next_line()
    kernel.expect(out, [1, 2])
    result = maiaray.run(kernel)
    (finding,) = result.findings
    assert (finding.kind, finding.line, result.finished) == ("wrong-result", line, True)
    assert "2 of the 4 values of out differ" in finding.message
    assert "at (1, 0), is 3, not 1" in finding.message
    assert run_clean(kernel, values=False).correct is None


def counting(watched):
    """Each tile adds its index to a ring's block, on each of five turns."""
    kernel = Kernel(SIX_TILES)
    ring = kernel.tile.ring((2, 32), mxfp4, "blocks")
    for turn in kernel.loop(5):
        block = ring.next()
        kernel.tile.vector.run(lambda turn=turn: turn + kernel.tile.index, [], block)
        if watched:
            kernel.watch(block[1], "sum", most=3)
    return kernel


def test_a_watch_keeps_each_units_first_values_and_takes_no_time():
    result = run_clean(counting(watched=True))
    by_unit = {}
    for each in result.snapshots:
        assert (each.name, each.chip, each.values.shape) == ("sum", 0, (32,))
        assert LAUNCH / 1e9 < each.time_s < result.time_s
        by_unit.setdefault(each.unit, []).append(each.values[0])
    assert by_unit == {
        f"cluster {cluster}, tile {tile}": [tile, tile + 1, tile + 2]
        for cluster in range(2)
        for tile in range(3)
    }
    assert result.time_s == run_clean(counting(watched=False)).time_s


def test_a_watch_sees_any_buffer_as_it_is_at_that_instruction():
    kernel = round_kernel()
    held = load_tile(kernel, "x", [1, 2], int32)
    kernel.watch(held, "before")
    kernel.tile.vector.run(lambda x: x * 10, held, held)
    store_tile(kernel, held)
    kernel.watch(held.at(cluster=0, tile=0), "after")
    seen = [(each.name, each.values.tolist()) for each in run_clean(kernel).snapshots]
    assert seen == [("before", [1, 2]), ("after", [10, 20])]


def test_a_run_stops_at_the_instruction_that_makes_the_first_nan():
    kernel = round_kernel()
    held, roots = load_tile(kernel, "x", [[4, -1, -9]], fp32), kernel.tile.buffer((1, 3), bf16, "r")
    line = next_line()
    kernel.tile.vector.run(lambda x: x.sqrt(), held, roots)
    store_tile(kernel, roots)
    finding = fatal_finding(kernel, stop_at_nan=True)
    assert (finding.kind, finding.line) == ("nan", line)
    assert "to r at (0, 1) of the output, where 2 of 3 are NaN" in finding.message
    np.testing.assert_array_equal(run_clean(kernel).outputs["out"], [[2, np.nan, np.nan]])
    with pytest.raises(InputError, match="without values"):
        maiaray.run(kernel, stop_at_nan=True, values=False)


def test_infinity_does_not_stop_a_run():
    assert run_clean(echo([np.inf])[0], stop_at_nan=True).outputs["out"] == np.inf


def small_program():
    kernel = Kernel(SIX_TILES, name="demo")
    staged, held = kernel.cluster.buffer((4, 8), fp32, "in"), kernel.tile.buffer((8, 4), bf16, "t")
    source, done = kernel.device.buffer((9, 4, 8), fp32, "x"), kernel.tile.semaphore("done")
    first = kernel.parameter("first", 0, 4)
    for turn in kernel.loop(3):
        kernel.cluster.dma[1].copy(source[first + turn], staged, priority=2)
        kernel.tile.dma.copy(staged, held, transpose=True, signal=done.give(2))
    return kernel


def test_assembly_shows_operands_loops_inferred_waits_and_source_lines():
    text = small_program().assembly()
    for line in (
        r"program demo",
        r"parameter first: 0 to 4",
        r"buffer b1: 64 B of tile SRAM  ; t",
        r"semaphore s1: 1 per cluster, from 0  ; inferred for in",
        r"every cluster:\n +\d+  loop i\d+ < 3 .*",
        r" +\d+      DMA 1: copy b2\+\(.*128\*first.*\) fp32\[4, 8: 32, 4\] -> b0 .*",
        r".* priority=2 \| wait s1 >= r\d+ \| signal s1 \+= 1  ; .*test_debugging.py:\d+",
        r".* -> b1 bf16\[8, 4: 8, 2\] transpose=1 .*\| signal s0 \+= 2 .*",
    ):
        assert re.search(f"^{line}$", text, re.MULTILINE), (line, text)
    assert text == small_program().assembly()


def loaded(kernel):
    return kernel.load(kernel.input("c", [1], int32, control=True), 0, 1)


@pytest.mark.parametrize(
    "integer",
    [
        lambda kernel: kernel.parameter("n", 0, 1),
        lambda kernel: kernel.rank,
        lambda kernel: kernel.tile.index,
        lambda kernel: kernel.cluster.index,
        lambda kernel: next(kernel.loop(2)),
        loaded,
    ],
)
@pytest.mark.parametrize("as_count", [False, True])
def test_a_run_time_integer_of_another_kernel_is_refused(integer, as_count):
    kernel, foreign = Kernel(SIX_TILES, chips=2), integer(Kernel(chips=2))
    kernel.parameter("twin", 0, 1)  # The same register and bounds, but not the same value.
    semaphore = kernel.tile.semaphore()
    line = next_line()
    for _ in kernel.loop(foreign if as_count else 1):
        kernel.tile.dma.sync(signal=semaphore.give(1 if as_count else 2 * foreign + 1))
    with pytest.raises(ProgramError, match="integer that belongs to another kernel") as caught:
        kernel.build()
    assert caught.value.finding.line == line + (not as_count)
