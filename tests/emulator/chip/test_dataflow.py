"""What the chip does: semaphores, control flow, memories, and when values are read and written."""

import inspect
import re
from typing import Any

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import maiaray
from maiaray import InputError
from maiaray.lang import Kernel, fp32, int32
from tests.helpers.round_chip import (
    ISSUE,
    LAUNCH,
    LOCAL_SIGNAL,
    REMOTE_SIGNAL,
    busy,
    round_kernel,
    timeline,
)
from tests.helpers.run_results import fatal_finding, run_clean

SIX_TILES = {"chip.clusters": 2, "chip.tiles_per_cluster": 3}


def next_line() -> str:
    return f"test_dataflow.py:{inspect.stack(0)[1].lineno + 1}"


def failure(kernel: Kernel, **arguments: int) -> str:
    """The message, without the folder of this file and the padding of its columns."""
    message = fatal_finding(kernel, arguments, checks=False).message
    return re.sub(r"(?<=\S) {3,}", " | ", re.sub(r"\S*/(?=test_)", "", message))


def test_reach_leaves_the_count_and_take_subtracts() -> None:
    kernel = round_kernel()
    count = kernel.tile.semaphore(initial=1)
    for _ in kernel.loop(4):
        busy(kernel, 1000, signal=count.give(2))
    # The count goes 1, then 3 - 1, then 4 - 4, then 2, then 4.
    waits = [count.reach(1), count.reach(3), count.reach(3, take=1), count.take(4), count.take(3)]
    for wait in waits:
        kernel.tile.vector.sync(wait=wait)
    ran = timeline(kernel)
    signals = [each.end + LOCAL_SIGNAL for each in ran[:4]]
    assert ran[4].start == ran[4].issued
    assert [each.start for each in ran[5:]] == [signals[0], signals[0], signals[1], signals[3]]


@pytest.mark.parametrize("late", [0, 1])
def test_two_waits_both_hold_and_neither_subtracts_until_then(late: int) -> None:
    kernel = round_kernel()
    tile, pair = kernel.tile, kernel.tile.semaphore(count=2)
    busy(kernel, 100, signal=pair[1 - late])
    busy(kernel, 1000, signal=pair[late])
    tile.dma[0].sync(wait=[pair[0], pair[1]])
    tile.dma[1].sync(wait=pair[1 - late].reach(1))
    first, second, both, onlooker = timeline(kernel)
    assert (onlooker.start, both.start) == (first.end + LOCAL_SIGNAL, second.end + LOCAL_SIGNAL)


def test_one_signal_lets_one_taker_through() -> None:
    kernel = round_kernel()
    token = kernel.tile.semaphore()
    for _ in kernel.loop(3):
        busy(kernel, 1000, signal=token)
    for lane in range(3):
        kernel.tile.dma[lane].sync(wait=token)
    ran = timeline(kernel)
    assert [each.start for each in ran[3:]] == [each.end + LOCAL_SIGNAL for each in ran[:3]]


@pytest.mark.parametrize("option", ["wait", "signal"])
def test_a_third_wait_or_signal_is_refused(option: str) -> None:
    kernel = round_kernel()
    three = kernel.tile.semaphore(count=3, initial=1)
    line = next_line()
    kernel.tile.dma.sync(**{option: [three[0], three[1], three[2]]})
    assert failure(kernel).startswith(f"{line}: an instruction takes at most 2 waits and 2 signals")


def test_tiles_pass_a_token_across_the_chip() -> None:
    kernel = round_kernel(SIX_TILES)
    token, place = kernel.tile.semaphore(), kernel.cluster.index * 3 + kernel.tile.index
    following = token.at(cluster=(place + 1) % 6 // 3, tile=(place + 1) % 3)
    busy(kernel, 100, wait=token.take(place > 0), signal=following)
    expected = [LAUNCH + ISSUE + hops * (100 + REMOTE_SIGNAL) for hops in range(6)]
    assert [each.start for each in timeline(kernel)] == expected


@pytest.mark.parametrize("n", [0, 1, 4])
def test_loop_counts_follow_parameters_places_and_outer_loops(n: int) -> None:
    kernel = round_kernel(SIX_TILES)
    for outer in kernel.loop(kernel.parameter("n", 0, 4) + kernel.cluster.index):
        for _ in kernel.loop(outer - kernel.tile.index + 1):
            busy(kernel, 100)
    expected = [
        3 * cluster + tile
        for cluster in range(2)
        for tile in range(3)
        for outer in range(n + cluster)
        for _ in range(outer - tile + 1)
    ]
    assert [each.unit for each in timeline(kernel, n=n)] == expected


@pytest.mark.parametrize("arguments", [{}, {"n": 5}, {"n": -1}, {"n": 1.0}, {"n": 1, "m": 1}])
def test_arguments_must_match_the_parameters(arguments: dict[str, Any]) -> None:
    kernel = round_kernel()
    kernel.parameter("n", 0, 4)
    with pytest.raises(InputError, match=r"from 0 to 4|takes the parameters \['n'\]"):
        maiaray.run(kernel, arguments)


def steered(scores: list[int]) -> Kernel:
    """The vector processor finds the best score. Its place picks a row, and its value a count."""
    kernel = round_kernel()
    cluster, tile = kernel.cluster, kernel.tile
    staged, held = (unit.buffer(4, int32, control=True) for unit in (cluster, tile))
    found, shared = (unit.buffer(2, int32, control=True) for unit in (tile, cluster))
    cluster.dma.copy(kernel.input("scores", scores, int32, control=True), staged)
    tile.dma.copy(staged, held)
    tile.vector.run(lambda x: x.argmax().join(x.max()), held, found)
    tile.dma.copy(found, shared)
    row, count = kernel.load(shared[0], 0, 3), kernel.load(shared[1], 0, 9)
    table = kernel.input("table", np.arange(40).reshape(4, 10), fp32)
    cluster.dma.copy(table[row, :count], kernel.output("out", 10, fp32)[:count])
    for _ in kernel.loop(count):
        busy(kernel, 1000)
    return kernel


@pytest.mark.parametrize(("scores", "row", "count"), [([1, 0, 7, 2], 2, 7), ([1, 3, 0, 2], 1, 3)])
def test_the_vector_processor_steers_a_move_and_a_loop_with_or_without_values(
    scores: list[int], row: int, count: int
) -> None:
    kernel = steered(scores)
    full, timed = run_clean(kernel, checks=False), run_clean(kernel, values=False, checks=False)
    assert full.outputs["out"].tolist() == [10 * row + i if i < count else 0 for i in range(10)]
    assert (timed.time_s, timed.digest, timed.outputs) == (full.time_s, full.digest, {})
    ran = timeline(kernel)
    assert sum(each.opcode == "multiply" for each in ran) == count
    assert [each.size_bytes for each in ran if each.opcode == "copy"][-1] == 4 * count


def test_a_loaded_value_must_keep_its_bounds() -> None:
    assert "the control buffer holds 10, outside the declared 0 to 9" in failure(steered([10] * 4))


def test_a_load_in_a_loop_sees_each_new_value() -> None:
    kernel = round_kernel()
    tile, counter = kernel.tile, kernel.tile.buffer(1, int32, control=True)
    for _ in kernel.loop(4):
        tile.vector.run(lambda x: 2 * x + 1, counter, counter)
        for _ in kernel.loop(kernel.load(counter, 0, 15)):
            busy(kernel, 100)
    assert sum(each.opcode == "multiply" for each in timeline(kernel)) == 1 + 3 + 7 + 15


@pytest.mark.parametrize(
    ("unit", "key", "memory"),
    [
        ("device", "hbm.capacity", "HBM"),
        ("cluster", "cluster.sram_capacity", "cluster SRAM"),
        ("tile", "tile.sram_capacity", "tile SRAM"),
    ],
)
def test_a_memory_holds_its_capacity_and_no_more(unit: str, key: str, memory: str) -> None:
    def filled(words: int) -> Kernel:
        kernel = round_kernel(SIX_TILES | {key: "1000B"})
        getattr(kernel, unit).ring(50, fp32, "blocks", depth=3)
        getattr(kernel, unit).buffer(words, fp32, "rest")
        return kernel

    run_clean(filled(100))
    finding = fatal_finding(filled(101), values=False)
    assert finding.kind == "overflow"
    assert re.search(f"(?s)fit in {memory}: .* 4 B more.* 600 B  blocks", finding.message)


@pytest.mark.parametrize("unit", ["device", "cluster", "tile"])
def test_semaphores_are_limited_too(unit: str) -> None:
    kernel = round_kernel({f"{unit}.semaphores": 3})
    getattr(kernel, unit).semaphore(count=4)
    assert f"needs 4 semaphores in a {unit}, which has 3 ({unit}.semaphores)" in failure(kernel)


@pytest.mark.parametrize(("delay", "seen"), [(100, 0), (3900, 0), (4500, 1)])
def test_operands_are_read_at_the_start_and_results_appear_at_the_end(
    delay: int, seen: int
) -> None:
    """During or after a move of 4.4 us, its source is overwritten and its target is read."""
    kernel = round_kernel({"cluster.dma_bandwidth": "1 B/cycle"})
    dma, go = kernel.cluster.dma, kernel.cluster.semaphore()
    source = kernel.input("source", np.ones(1000), fp32, manual=True)
    target = kernel.output("target", 1000, fp32, manual=True)
    dma[0].copy(source, target)
    busy(kernel, delay, signal=go)
    dma[1].copy(kernel.input("other", [7], fp32), source[-1:], wait=go.reach(1))
    dma[2].copy(target[:1], kernel.output("glimpse", 1, fp32), wait=go.reach(1))
    outputs = run_clean(kernel, checks=False).outputs
    assert_array_equal(outputs["target"], 1)
    assert outputs["glimpse"] == seen


def relay(omitted: str | None) -> Kernel:
    """Doubles rows through one manual buffer at each level. Every wait here is needed."""
    kernel = round_kernel()
    cluster, tile = kernel.cluster, kernel.tile
    source = kernel.input("source", np.arange(1, 4001).reshape(4, 1000), fp32)
    target = kernel.output("target", (4, 1000), fp32)
    staged, held = (unit.buffer(1000, fp32, manual=True) for unit in (cluster, tile))
    done = {name: cluster.semaphore(name, initial=int(name == "stored")) for name in RELAY}

    def after(wait: str, signal: str) -> dict[str, Any]:
        return {"wait": [] if wait == omitted else done[wait], "signal": done[signal]}

    for row in kernel.loop(4):
        cluster.dma[0].copy(source[row], staged, **after("stored", "staged"))
        tile.dma[0].copy(staged, held, **after("staged", "held"))
        tile.vector.run(lambda x: x * 2, held, held, **after("held", "doubled"))
        tile.dma[1].copy(held, staged, **after("doubled", "returned"))
        cluster.dma[1].copy(staged, target[row], **after("returned", "stored"))
    return kernel


RELAY = ["staged", "held", "doubled", "returned", "stored"]


@pytest.mark.parametrize("omitted", [None, *RELAY])
def test_removing_a_needed_wait_changes_the_values_and_runs_without_them_take_as_long(
    omitted: str | None,
) -> None:
    full, timed = (
        run_clean(relay(omitted), values=values, checks=False) for values in (True, False)
    )
    right = np.array_equal(full.outputs["target"].ravel(), 2 * np.arange(1, 4001))
    assert right == (omitted is None)
    assert (timed.time_s, timed.digest) == (full.time_s, full.digest)


def test_the_digest_tells_schedules_apart() -> None:
    digests = {run_clean(relay(omitted), checks=False).digest for omitted in [None, *RELAY]}
    assert len(digests) == 6


def test_a_deadlock_names_who_waits_for_what_and_who_could_signal() -> None:
    kernel = round_kernel()
    tile = kernel.tile
    loaded, free = tile.semaphore("loaded", initial=1), tile.semaphore("free", count=2)
    first = next_line()
    tile.dma.sync(wait=free[1], signal=loaded)
    second = next_line()
    tile.tensor.sync(wait=loaded.take(2), signal=free[1])
    headline, *rest = failure(kernel).splitlines()
    assert re.fullmatch(r"Deadlock at 1[.\d]* us: 2 queues wait for each other.", headline)
    assert rest == [
        f"  chip 0, cluster 0, tile 0, DMA 0 | waits for `free[1]` >= 1, has 0 | {first}",
        f"  chip 0, cluster 0, tile 0, tensor unit | waits for `loaded` >= 2, has 1 | {second}",
        f"`free[1]` is signalled next by {second}; `loaded` by {first}.",
    ]


def test_a_deadlock_puts_units_that_wait_alike_in_one_row() -> None:
    kernel = round_kernel(SIX_TILES)
    with kernel.when(kernel.cluster.index == 1):
        line = next_line()
        kernel.tile.vector.sync(wait=kernel.device.semaphore("never"))
    who = "chip 0, cluster 1, tile 0, vector processor (and 2 more)"
    headline, *rest = failure(kernel).splitlines()
    assert headline.endswith(": nothing is left to signal `never`.")
    assert rest == [f"  {who} | waits for `never` >= 1, has 0 | {line}"]


def test_a_signal_that_is_stuck_behind_a_full_queue_is_a_deadlock() -> None:
    def waiters_first(depth: int) -> tuple[Kernel, str]:
        kernel = round_kernel({"control.queue_depth": depth})
        go = kernel.tile.semaphore()
        for _ in kernel.loop(3):
            line = next_line()
            kernel.tile.vector.sync(wait=go)
        kernel.tile.dma.sync(signal=go.give(3))
        return kernel, line

    run_clean(waiters_first(3)[0])
    kernel, line = waiters_first(2)
    assert f"control | waits for room in the queue of vector processor | {line}" in failure(kernel)
