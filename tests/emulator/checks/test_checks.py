"""What each check finds and says. A line that a finding must name ends with a `# mark`."""

import re
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import maiaray
from maiaray.emulator.checks import limits
from maiaray.kernels.rows import map_rows
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Kernel, fp32, int32
from tests.helpers.partition_threads import on_threads
from tests.helpers.run_results import fatal_finding, run_clean
from tests.helpers.small_setups import SMALL_CHIP


@cache
def small_system():
    return maiaray.load_system("maia200", SMALL_CHIP)


FIRST_TILE = "the tile SRAM of chip 0, cluster 0, tile 0"


def small(chips=1):
    return Kernel(small_system(), chips=chips)


def line_of(mark):
    lines = Path(__file__).read_text(encoding="utf-8").splitlines()
    (number,) = [n for n, line in enumerate(lines, 1) if line.endswith(f"  # {mark}")]
    return number


def text(finding):
    """Its lines, with marks for the places in this file, `T` for times and `|` between columns."""
    lines = Path(__file__).read_text(encoding="utf-8").splitlines()
    message = re.sub(
        r"[^\s(]*test_checks\.py:(\d+)",
        lambda place: lines[int(place[1]) - 1].rpartition("  # ")[2],
        finding.message,
    )
    message = re.sub(r"[\d.]+ [pnum]s\b", "T", message)
    return [re.sub(r" {3,}", " | ", line.strip()) for line in message.splitlines()]


def only_finding(kernel, kind, **options):
    result = maiaray.run(kernel, **options)
    assert result.finished
    assert [each.kind for each in result.findings] == [kind]
    return result.findings[0]


def kinds(kernel, **options):
    return [each.kind for each in maiaray.run(kernel, **options).findings]


def late_reader(ordered):
    kernel = small()
    tile = kernel.tile
    held, other = tile.buffer(8, fp32, "held", manual=True), tile.buffer(4096, fp32)
    staged, written = kernel.cluster.buffer((2, 4), fp32), tile.semaphore("written")
    tile.vector.run(lambda: 1, [], held, signal=written if ordered else [])  # fill
    tile.vector.run(lambda: 1, [], other)
    tile.dma.copy(other[:4], staged[tile.index])
    tile.dma.copy(held[::2], staged[tile.index], wait=written if ordered else [])  # store
    return kernel


def test_inferred_waits_on_other_buffers_order_manual_ones_too():
    run_clean(late_reader(ordered=False))


def test_a_race_that_the_timing_hid():
    def build(ordered):
        kernel = small()
        tile = kernel.tile
        held = tile.buffer(8, fp32, "held", manual=True)
        staged, done = kernel.cluster.buffer((2, 4), fp32), tile.semaphore()
        tile.vector.run(lambda: 1, [], held, signal=[done] * ordered)  # early
        for _ in kernel.loop(100):
            tile.dma.sync(wait=done.reach(0))
        tile.dma.copy(held[::2], staged[tile.index], wait=done.reach(int(ordered)))  # late
        return kernel

    run_clean(build(True))
    finding = only_finding(build(False), "race")
    assert text(finding) == [
        f"Race on `held` in {FIRST_TILE}: no wait orders a read and a write.",
        "chip 0, cluster 0, tile 0, vector processor | writes bytes 0 to 31 | at T | early",
        "chip 0, cluster 0, tile 0, DMA 0 | reads 16 of bytes 0 to 27 | at T | late",
        "In this run the first happened to end T before the second began.",
    ]
    assert (Path(finding.file).name, finding.line) == ("test_checks.py", line_of("late"))
    assert not maiaray.run(build(False), checks=False).findings


@pytest.mark.parametrize("values", [True, False])
def test_tiles_that_store_to_one_place_race_and_those_that_interleave_do_not(values):
    def build(apart):
        kernel = small()
        held, staged = kernel.tile.buffer(4, fp32), kernel.cluster.buffer((4, 2), fp32)
        kernel.tile.vector.run(lambda: 1, [], held)
        kernel.tile.dma.copy(held, staged.reshape(8)[kernel.tile.index * apart :: 2])
        return kernel

    run_clean(build(1), values=values)
    lines = text(only_finding(build(0), "race", values=values))
    assert lines[0].endswith("no wait orders two writes.")
    assert lines[-1] == "The units that run one instruction must keep out of each other's way."


def test_a_count_that_a_fast_tile_could_reach_alone_orders_nothing():
    """The tiles keep in step in this run, but one of them could signal twice first."""

    def build(counters):
        kernel = small()
        cluster, tile = kernel.cluster, kernel.tile
        held, staged = tile.buffer(8, fp32), cluster.buffer((2, 2, 8), fp32, manual=True)
        target = kernel.output("target", (2, 2, 2, 8), fp32)
        arrived = cluster.semaphore(count=2)
        tile.vector.run(lambda: 1, [], held)
        for turn in kernel.loop(2):
            tile.dma.copy(held, staged[turn, tile.index], signal=arrived[turn % counters])
            wait = arrived[turn % counters].take(2)
            cluster.dma.copy(staged[turn], target[cluster.index, turn], wait=wait)
        return kernel

    run_clean(build(counters=2))
    only_finding(build(counters=1), "race")


def bounce(acknowledged):
    """Chip 1 fills a buffer, and then chip 0's message replaces its content."""
    kernel = small(chips=2)
    device, network = kernel.device, kernel.device.network
    data, inbox = kernel.input("data", [1, 2], fp32), device.buffer(2, fp32, "inbox", manual=True)
    note, turn = device.buffer(2, fp32, manual=True), device.semaphore("turn")
    with kernel.when(kernel.rank == 1):
        network.receive(inbox, 0)  # inbox
        device.dma.copy(data, inbox, signal=turn)  # clear
        network[1].send(data, 0, wait=turn)
    with kernel.when(kernel.rank == 0):
        network[1].receive(note, 1, signal=turn)
        network.send(data, 1, wait=turn.reach(int(acknowledged)))
    return kernel


def test_messages_order_chips_and_the_finding_is_the_same_across_partitions():
    run_clean(bounce(True))
    finding = only_finding(bounce(False), "race")
    assert {line.rpartition(" | ")[2] for line in text(finding)[1:3]} == {"inbox", "clear"}
    with on_threads((0, 1)):
        run_clean(bounce(True))
        assert only_finding(bounce(False), "race") == finding


@pytest.mark.parametrize(("rows", "expected"), [([0, 1, 2, 3], []), ([0, 1, 1, 3], ["race"])])
def test_a_scatter_races_only_on_the_rows_that_it_chose(rows, expected):
    kernel = small()
    cluster = kernel.cluster
    indices, source = (
        kernel.input("rows", np.reshape(rows, (2, 2)), int32),
        cluster.buffer(2, int32),
    )
    cluster.dma.copy(indices[cluster.index], source)
    cluster.dma.scatter(source, source, kernel.device.buffer(4, int32))
    assert kinds(kernel) == expected
    assert kinds(kernel, values=False) == []


@pytest.mark.parametrize("width", [3, 4])
def test_a_read_of_a_column_that_nothing_wrote(width):
    kernel = small()
    held = kernel.tile.buffer((5, 4), fp32, "held")
    kernel.tile.vector.run(lambda: 1, [], held[:2])
    kernel.tile.vector.run(lambda: 1, [], held[2:, :width])
    kernel.tile.vector.run(lambda x: x + 1, held, held)  # add
    if width == 4:
        run_clean(kernel)
        return
    assert text(only_finding(kernel, "unwritten-read")) == [
        f"Read of unwritten memory: nothing has written byte 44 of `held` in {FIRST_TILE}.",
        "chip 0, cluster 0, tile 0, vector processor | reads bytes 0 to 79 | at T | add",
    ]


@pytest.mark.parametrize(("length", "byte"), [(0, 0), (3, 12), (4, None)])
def test_an_output_is_written_whole_or_left_to_another_chip(length, byte):
    kernel = small(chips=2)
    target = kernel.output("target", 4, fp32)  # output
    with kernel.when(kernel.rank == 1):
        kernel.device.dma.copy(kernel.input("source", [1] * 4, fp32)[:length], target[:length])
    findings = maiaray.run(kernel).findings
    expected = [] if byte is None else [("unwritten-output", line_of("output"))]
    assert [(each.kind, each.line) for each in findings] == expected
    assert all(f"byte {byte} of the 16" in each.message for each in findings)


def test_a_finding_inside_a_shipped_kernel_names_the_line_that_called_it():
    kernel = small()
    source, target = kernel.device.buffer((4, 8), fp32), kernel.output("target", (4, 8), fp32)
    map_rows(Workspace(kernel), lambda x: x + 1, [source], [target])  # call
    finding = only_finding(kernel, "unwritten-read")
    assert (Path(finding.file).name, finding.line) == ("test_checks.py", line_of("call"))
    assert re.search(r"maiaray/kernels/\w+\.py:\d+ \(from call\)", text(finding)[1])


def test_a_semaphore_that_ends_above_its_start():
    kernel = small()
    free = kernel.tile.semaphore("free", initial=1)
    for _ in kernel.loop(3):
        kernel.tile.dma.sync(signal=free.give(2))  # give
        kernel.tile.vector.sync(wait=free)  # take
    name = "`free` of chip 0, cluster 0, tile 0 (and 3 more)"
    assert text(only_finding(kernel, "unbalanced")) == [
        f"Unbalanced semaphore: {name} starts at 1 and ends at 4.",
        "6 given | give",
        "3 taken | take",
    ]


def test_a_counter_may_end_anywhere_but_must_be_awaited():
    def build(awaited):
        kernel = small()
        counter = kernel.device.semaphore("counter")
        kernel.tile.dma.sync(signal=counter)
        kernel.device.dma.sync(wait=[counter.reach(2)] * awaited)
        return kernel

    run_clean(build(True))
    assert "signalled and never awaited" in only_finding(build(False), "unbalanced").message


def test_a_deadlock_puts_its_cycle_before_those_that_only_wait_behind_it():
    kernel = small()
    device = kernel.device
    a, b, after = (device.semaphore(name) for name in ("a", "b", "after"))
    kernel.cluster.dma.sync(wait=after)  # bystander
    device.dma.sync(wait=a, signal=[b, after])  # first
    device.network.sends.sync(wait=b, signal=a)  # second
    assert text(fatal_finding(kernel)) == [
        "Deadlock at T: 2 queues wait for each other.",
        "chip 0, device, DMA 0 | waits for `a` >= 1, has 0 | first",
        "chip 0, device, send 0 | waits for `b` >= 1, has 0 | second",
        "`a` is signalled next by second; `b` by first.",
        "Also waiting:",
        "chip 0, cluster 0, DMA 0 (and 1 more) | waits for `after` >= 1, has 0 | bystander",
    ]


def test_a_deadlock_finds_the_signal_that_is_not_yet_issued():
    kernel = small()
    go = kernel.device.semaphore("go")
    for _ in kernel.loop(1000):
        kernel.device.dma.sync(wait=go)  # crowd
    kernel.device.network.sends.sync(signal=go.give(1000))  # unissued
    assert text(fatal_finding(kernel))[1:] == [
        "chip 0, device, DMA 0 | waits for `go` >= 1, has 0 | crowd",
        "chip 0, device, control | waits for room in the queue of DMA 0 | crowd",
        "`go` is signalled next by unissued.",
    ]


def test_an_index_that_leaves_its_tensor_as_the_kernel_runs():
    kernel = small()
    source, target = kernel.input("source", np.ones((3, 2)), fp32), kernel.device.buffer(2, fp32)
    for row in kernel.loop(4):
        kernel.device.dma.copy(source[row], target)  # beyond
    finding = fatal_finding(kernel)
    assert (finding.kind, finding.line) == ("out-of-bounds", line_of("beyond"))


def test_a_send_and_a_receive_of_different_sizes():
    kernel = small(chips=2)
    network, peer = kernel.device.network, 1 - kernel.rank
    network.receive(kernel.device.buffer(3, fp32), peer)
    network.send(kernel.input("source", [1, 2], fp32), peer)  # short
    finding = fatal_finding(kernel)
    assert (finding.kind, finding.line) == ("mismatch", line_of("short"))
    assert re.search(r"8 B.*12 B", finding.message)


@pytest.mark.parametrize("what", limits.MOST)
def test_a_run_too_large_to_check_says_so_and_runs_unchecked(what, monkeypatch):
    kernel = small()
    arrived, held = kernel.cluster.semaphore(), kernel.tile.buffer(8, fp32)
    kernel.tile.vector.run(lambda: 1, [], held, signal=arrived)
    kernel.cluster.dma.sync(wait=arrived.take(2))
    run_clean(kernel)
    monkeypatch.setitem(limits.MOST, what, 3)
    with pytest.raises(maiaray.InputError, match=f"too large to check.* 3 {what}.*--no-checks"):
        maiaray.run(kernel)
    run_clean(kernel, checks=False)
