"""How long the chip takes, against arithmetic on round numbers. A cycle is 1 ns here."""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import pytest

from maiaray.lang import Kernel, bf16, fp32
from tests.helpers.round_chip import (
    HBM_LATENCY,
    ISSUE,
    LAUNCH,
    LOCAL_SIGNAL,
    REMOTE_SIGNAL,
    TENSOR_STARTUP,
    VECTOR_STARTUP,
    busy,
    round_kernel,
    timeline,
)
from tests.helpers.run_results import run_clean

MB = 10**6
TILE_LATENCY, CLUSTER_LATENCY = 60, 130
LATENCIES = {"tile.dma_latency": "60 cycles", "cluster.dma_latency": "130 cycles"}


def load_clusters(kernel: Kernel, size_bytes: int, lane: int = 0) -> None:
    source, target = (
        unit.buffer(size_bytes // 2, bf16) for unit in (kernel.device, kernel.cluster)
    )
    kernel.cluster.dma[lane].copy(source, target)


def load_tiles(kernel: Kernel, size_bytes: int, lane: int = 0) -> None:
    source, target = (unit.buffer(size_bytes // 2, bf16) for unit in (kernel.cluster, kernel.tile))
    kernel.tile.dma[lane].copy(source, target)


def test_a_run_is_the_launch_then_the_issue_then_the_work() -> None:
    kernel = round_kernel()
    busy(kernel, 500)
    time_s = run_clean(kernel, checks=False).time_s
    assert time_s == pytest.approx((LAUNCH + ISSUE + 500) * 1e-9, abs=1e-13)


@pytest.mark.parametrize("size_bytes", [100, 65_600, 20 * MB])
@pytest.mark.parametrize(
    "slowest",
    [
        {"hbm.bandwidth": "100GB/s"},
        {"hbm.bandwidth": "400GB/s", "hbm.efficiency": "25%"},
        {"noc.global_bandwidth": "100 B/cycle"},
        {"noc.port_bandwidth": "100 B/cycle"},
        {"cluster.dma_bandwidth": "100 B/cycle"},
        {"cluster.sram_bandwidth": "100 B/cycle"},
    ],
    ids=str,
)
def test_a_load_from_hbm_goes_at_its_slowest_rate(slowest: dict[str, str], size_bytes: int) -> None:
    kernel = round_kernel(LATENCIES | slowest)
    load_clusters(kernel, size_bytes)
    (move,) = timeline(kernel)
    assert move.took == size_bytes / 100 + CLUSTER_LATENCY + HBM_LATENCY
    assert move.size_bytes == size_bytes


@pytest.mark.parametrize(
    "slowest",
    [
        "cluster.sram_bandwidth",
        "noc.cluster_bandwidth",
        "tile.dma_bandwidth",
        "tile.sram_bandwidth",
    ],
)
def test_a_load_into_a_tile_goes_at_its_slowest_rate(slowest: str) -> None:
    kernel = round_kernel(LATENCIES | {slowest: "50 B/cycle", "hbm.bandwidth": "1GB/s"})
    load_tiles(kernel, MB)
    assert [move.took for move in timeline(kernel)] == [MB / 50 + TILE_LATENCY]


def test_a_tile_converts_at_its_own_end() -> None:
    kernel = round_kernel()
    narrow, wide = kernel.cluster.buffer(1000, bf16), kernel.tile.buffer(1000, fp32)
    kernel.tile.dma.copy(narrow, wide)
    kernel.tile.dma.copy(wide, narrow)
    assert [move.size_bytes for move in timeline(kernel)] == [2000, 2000]


def test_moves_in_one_queue_overlap_their_latencies() -> None:
    kernel = round_kernel(LATENCIES | {"hbm.bandwidth": "100GB/s"})
    for _ in range(5):
        load_clusters(kernel, 10_000)
    moves = timeline(kernel)
    assert moves[-1].end - moves[0].start == 5 * 100 + CLUSTER_LATENCY + HBM_LATENCY


@pytest.mark.parametrize(
    ("slowest", "sharers"), [("tile.sram_bandwidth", 2), ("tile.dma_bandwidth", 1)]
)
def test_two_engines_share_a_memory_but_not_their_own_rates(slowest: str, sharers: int) -> None:
    kernel = round_kernel({slowest: "100 B/cycle", "noc.burst": "1000B"})
    load_tiles(kernel, MB, lane=0)
    load_tiles(kernel, MB, lane=1)
    # Both end late: they take turns, rather than one going first.
    assert [move.took for move in timeline(kernel)] == [pytest.approx(sharers * 10_000, abs=30)] * 2


@pytest.mark.parametrize("clusters", [1, 2, 3, 4, 7])
def test_clusters_share_hbm_once_their_ports_can_fill_it(clusters: int) -> None:
    rates = {"hbm.bandwidth": "250GB/s", "noc.port_bandwidth": "100 B/cycle", "noc.burst": "10kB"}
    kernel = round_kernel(rates | {"chip.clusters": clusters})
    load_clusters(kernel, 10 * MB)
    expected = 10 * MB / min(100, 250 / clusters) + HBM_LATENCY
    assert [move.took for move in timeline(kernel)] == [pytest.approx(expected, 0.003)] * clusters


def test_tiles_share_only_their_own_clusters_network() -> None:
    layout = {"chip.clusters": 3, "chip.tiles_per_cluster": 5}
    kernel = round_kernel(layout | {"noc.cluster_bandwidth": "100 B/cycle"})
    load_tiles(kernel, MB)
    assert max(move.took for move in timeline(kernel)) == 5 * MB / 100


@pytest.mark.parametrize(
    ("rows", "depth", "columns", "blocks"),
    [
        (1, 1, 1, 1),
        (32, 8, 16, 1),
        (33, 8, 16, 2),
        (32, 9, 16, 2),
        (32, 8, 17, 2),
        (65, 100, 97, 3 * 13 * 7),
    ],
)
@pytest.mark.parametrize("transposed", [False, True])
def test_a_multiply_takes_a_cycle_for_each_padded_block(
    rows: int, depth: int, columns: int, blocks: int, transposed: bool
) -> None:
    kernel = round_kernel({"tensor.rows": 32, "tensor.columns": 16, "tensor.depth_bf16": 8})
    tile = kernel.tile
    left, out = tile.buffer((rows, depth), bf16), tile.buffer((rows, columns), fp32)
    right = tile.buffer((columns, depth) if transposed else (depth, columns), bf16)
    tile.tensor.multiply(left, right, out, transposed=transposed)
    assert [each.took for each in timeline(kernel)] == [TENSOR_STARTUP + blocks]


@pytest.mark.parametrize(
    ("function", "elements", "results", "cycles"),
    [
        # Each pass over the lanes takes a slot to load, one to store, and those of its operations.
        (lambda x: x, 100, 100, 1),
        (lambda x: x, 101, 101, 2),
        (lambda x: x * 2, 100, 100, 2),
        (lambda x: x * x + 1, 1000, 1000, 10 * 3 // 2),
        (lambda x: x.exp(), 2000, 2000, 20 * 7 // 2),
        (lambda x: 1 / x, 2000, 2000, 20 * 7 // 2),
        (lambda x: x.sum().sqrt(), 1000, 1, (10 * 2 + 1 + 5 + 1 + 1) // 2 + 7),
    ],
)
def test_a_vector_program_takes_its_slots(
    function: Callable[..., Any], elements: int, results: int, cycles: int
) -> None:
    unit = {"vector.lanes_32bit": 100, "vector.slots": 2, "vector.transcendental_slots": 5}
    kernel = round_kernel(unit)
    tile = kernel.tile
    tile.vector.run(function, tile.buffer(elements, fp32), tile.buffer(results, fp32))
    assert [each.took for each in timeline(kernel)] == [VECTOR_STARTUP + cycles]


def test_an_instruction_with_an_empty_operand_takes_no_time_but_still_signals() -> None:
    kernel = round_kernel()
    tile, length = kernel.tile, kernel.parameter("length", 0, 9)
    block, done = tile.buffer(9, fp32)[:length], tile.semaphore()
    tile.vector.run(lambda x: x, block, block, signal=done)
    busy(kernel, 100, wait=done)
    assert [each.took for each in timeline(kernel, length=0)] == [0, 100]


def test_a_queue_runs_one_at_a_time_while_other_queues_run_beside_it() -> None:
    kernel = round_kernel({"tile.dma_bandwidth": "1 B/cycle"})
    for cycles in (900, 100, 500):
        busy(kernel, cycles)
    load_tiles(kernel, 300)
    *multiplies, move = timeline(kernel)
    assert [each.took for each in multiplies] == [900, 100, 500]
    assert all(later.start == earlier.end for earlier, later in pairwise(multiplies))
    assert move.start == LAUNCH + 4 * ISSUE


def test_a_waiting_instruction_holds_up_its_whole_queue() -> None:
    kernel = round_kernel()
    tile, go = kernel.tile, kernel.tile.semaphore()
    tile.dma.sync(wait=go)
    load_tiles(kernel, 100)
    busy(kernel, 1000, signal=go)
    _, move, multiply = timeline(kernel)
    assert move.start == multiply.end + LOCAL_SIGNAL


def test_a_short_move_does_not_end_before_an_earlier_one_in_its_queue() -> None:
    kernel = round_kernel()
    load_clusters(kernel, 100)
    kernel.cluster.dma.copy(kernel.cluster.buffer(1, fp32), kernel.cluster.buffer(1, fp32))
    from_hbm, nearby = timeline(kernel)
    assert nearby.start + HBM_LATENCY / 2 < nearby.end == from_hbm.end


def test_a_signal_to_another_unit_takes_longer() -> None:
    kernel = round_kernel()
    near, far = kernel.tile.semaphore(), kernel.cluster.semaphore()
    busy(kernel, 1000, signal=[near, far])
    kernel.tile.dma[0].sync(wait=near)
    kernel.tile.dma[1].sync(wait=far)
    signaller, *waiters = timeline(kernel)
    assert [each.start - signaller.end for each in waiters] == [LOCAL_SIGNAL, REMOTE_SIGNAL]


@pytest.mark.parametrize("depth", [1, 3])
def test_a_full_queue_holds_up_the_control_processor(depth: int) -> None:
    kernel = round_kernel({"control.queue_depth": depth})
    for _ in kernel.loop(8):
        busy(kernel, 1000)
    load_tiles(kernel, 100)
    *multiplies, move = timeline(kernel)
    assert multiplies[depth - 1].issued == LAUNCH + depth * ISSUE
    for leaving, entering in zip(multiplies, multiplies[depth:], strict=False):
        assert entering.issued == leaving.end + ISSUE
    assert move.start == multiplies[-1].issued + ISSUE
