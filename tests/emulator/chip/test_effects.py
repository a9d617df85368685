"""Each feature of the chip moves time or energy by what arithmetic predicts.

On the round chip a cycle is 1 ns, so a rate in B/cycle is also one in B/ns.
"""

import pytest

import maiaray
from maiaray.lang import Kernel, bf16, format_named, fp32, sparse, uint8
from tests.helpers.round_chip import (
    HBM_LATENCY,
    ISSUE,
    LAUNCH,
    TENSOR_STARTUP,
    busy,
    round_kernel,
    timeline,
)
from tests.helpers.run_results import run_clean

MEGABYTE = 1_000_000
BURST = 256 * 1024
DEPTH = 1920
"""Whole blocks in every format of every generation."""
SLOW_HBM = {"hbm.bandwidth": "1TB/s"}
REGIONS = SLOW_HBM | {
    "chip.clusters": 2,
    "hbm.regions": 2,
    "hbm.far_bandwidth": "125GB/s",
    "hbm.far_latency": "70ns",
}
REPORTED_PFLOPS = {
    "maia100": {"bf16": 0.8, "fp8": 1.5, "fp6": 3},
    "maia200": {"bf16": 10.145 / 8, "fp8": 5.072, "fp6": 5.072, "fp4": 10.145, "mxfp4": 10.145},
    "maia200-paper": {"bf16": 1.180, "fp8": 4.719},
    "maia300": {"fp8": 6.9, "fp4": 13.8},
}
RATED_W = {"maia100": 500, "maia200": 750, "maia300": 950}


def timed(kernel):
    return run_clean(kernel, values=False, checks=False, detail="summary")


def nanoseconds(kernel):
    return timed(kernel).time_s * 1e9 - LAUNCH


def multiplying(system, name, turns):
    """Every tensor unit multiplies blocks that it already holds."""
    kernel = Kernel(system)
    block = kernel.tile.buffer((512, DEPTH), format_named(name))
    out = kernel.tile.buffer((512, 512), bf16)
    for _ in kernel.loop(turns):
        kernel.tile.tensor.multiply(block, block, out, transposed=True)
    return kernel


def streaming(system, turns):
    """Every cluster reads from the HBM that is nearest to it."""
    kernel = Kernel(system)
    source = kernel.device.buffer((kernel.cluster.count, 8 * MEGABYTE), uint8, region="split")
    staged = kernel.cluster.buffer(8 * MEGABYTE, uint8)
    for _ in kernel.loop(turns):
        kernel.cluster.dma.copy(source[kernel.cluster.index], staged)
    return kernel


@pytest.mark.parametrize(
    ("system", "name"),
    [(system, name) for system in REPORTED_PFLOPS for name in REPORTED_PFLOPS[system]],
)
def test_the_tensor_units_reach_their_reported_rate(system, name):
    kernel = multiplying(system, name, turns=2000)
    flops = kernel.cluster.count * kernel.tile.count * 2000 * 2 * 512 * 512 * DEPTH
    assert flops / timed(kernel).time_s / 1e15 == pytest.approx(
        REPORTED_PFLOPS[system][name], rel=0.01
    )


@pytest.mark.parametrize(
    ("system", "rated_tb_per_s"), [("maia100", 1.8), ("maia200", 7), ("maia300", 18)]
)
def test_hbm_streams_at_its_reported_rate_less_its_assumed_losses(system, rated_tb_per_s):
    ideal = maiaray.load_system(system, {"hbm.efficiency": "100%", "control.launch": 0})
    result = timed(streaming(ideal, turns=50))
    assert result.hbm_bytes / result.time_s / 1e12 == pytest.approx(rated_tb_per_s, rel=0.01)


@pytest.mark.parametrize("system", RATED_W)
def test_an_idle_chip_draws_its_static_power_and_a_stream_adds_its_bytes(system):
    """tests/kernels/test_gemm.py has the chip at peak."""
    hardware = maiaray.load_system(system)
    idle, stream = timed(Kernel(hardware)), timed(streaming(hardware, turns=20))
    assert idle.power_w == pytest.approx(hardware.power.static_watts)
    energy = hardware.energy
    byte_j = (energy.hbm_fj + energy.global_network_fj + energy.cluster_sram_fj) / 1e15
    moving_w = byte_j * stream.hbm_bytes / stream.time_s
    assert stream.power_w == pytest.approx(idle.power_w + moving_w, rel=1e-3)
    assert stream.power_w < 0.85 * RATED_W[system]


def test_each_part_of_the_energy_is_its_events_times_their_price():
    kernel = round_kernel({"power.nominal_clock": "1GHz"})
    shape, energy = (64, 512), kernel.system.energy
    size_bytes = 64 * 512 * 2
    remote, near = kernel.device.buffer(shape, bf16, host=True), kernel.device.buffer(shape, bf16)
    staged, held = kernel.cluster.buffer(shape, bf16), kernel.tile.buffer(shape, bf16)
    kernel.device.dma.copy(remote, near)
    kernel.cluster.dma.copy(near, staged)
    kernel.tile.dma.copy(staged, held)
    kernel.tile.tensor.multiply(held, held, kernel.tile.buffer((64, 64), fp32), transposed=True)
    result = timed(kernel)
    expected_fj = {
        "arithmetic": 64 * 64 * 512 * energy.mac_bf16_fj,
        "control": 4 * energy.instruction_fj,
        # Written once; each operand is read once for each of two blocks; the result is written.
        "tile_sram": (5 * size_bytes + 64 * 64 * 4) * energy.tile_sram_fj,
        "cluster_network": size_bytes * energy.cluster_network_fj,
        "cluster_sram": 2 * size_bytes * energy.cluster_sram_fj,
        "global_network": 2 * size_bytes * energy.global_network_fj,
        "hbm": 2 * size_bytes * energy.hbm_fj,
        "host": size_bytes * energy.host_fj,
        "network": 0,
        "static": 150 * result.time_s * 1e15,
    }
    parts_fj = {part: joules * 1e15 for part, joules in result.energy_by_part_j.items()}
    assert parts_fj == pytest.approx(expected_fj)
    assert result.power_w == pytest.approx(sum(expected_fj.values()) / 1e15 / result.time_s)


@pytest.mark.parametrize(("kept", "group_bytes"), [(16, 32), (8, 18), (4, 10)])
def test_sparse_operands_travel_as_their_kept_elements_and_masks(kept, group_bytes):
    kernel = round_kernel(SLOW_HBM | {"tile.dma_bandwidth": "100B/cycle"})
    dtype, groups = bf16 if kept == 16 else sparse(bf16, kept), 50_000
    staged = kernel.cluster.buffer(16 * groups, dtype)
    kernel.cluster.dma.copy(kernel.device.buffer(16 * groups, dtype), staged)
    kernel.tile.dma.copy(staged, kernel.tile.buffer(16 * groups, bf16))
    load, expand = timeline(kernel)
    assert load.took == pytest.approx(HBM_LATENCY + groups * group_bytes / 1000, abs=0.1)
    assert expand.took == pytest.approx(groups * group_bytes / 100, abs=0.1)
    assert timed(kernel).energy_by_part_j["hbm"] * 1e12 == pytest.approx(groups * group_bytes * 32)


@pytest.mark.parametrize(("multicast", "reads"), [(True, 1), (False, 4)])
def test_a_multicast_reads_hbm_once_for_four_clusters(multicast, reads):
    kernel = round_kernel(SLOW_HBM | {"chip.clusters": 4})
    move = kernel.device.dma.multicast if multicast else kernel.cluster.dma.copy
    move(kernel.device.buffer(MEGABYTE, uint8), kernel.cluster.buffer(MEGABYTE, uint8))
    result = timed(kernel)
    assert nanoseconds(kernel) == pytest.approx(ISSUE + HBM_LATENCY + reads * 1000, abs=0.1)
    assert result.hbm_bytes == reads * MEGABYTE
    assert result.energy_by_part_j["hbm"] * 1e12 == pytest.approx(reads * MEGABYTE * 32)


@pytest.mark.parametrize(
    ("priorities", "ends"),
    [
        ((0, 0, 0), (3, 3, 3)),
        ((0, 0, 1), (3, 3, 1)),
        ((2, 0, 2), (2, 3, 2)),
        ((1, 3, 2), (3, 1, 2)),
    ],
)
def test_moves_that_share_hbm_end_in_order_of_priority(priorities, ends):
    kernel = round_kernel(SLOW_HBM)
    source = kernel.device.buffer(10 * MEGABYTE, uint8)
    for engine, priority in enumerate(priorities):
        target = kernel.cluster.buffer(10 * MEGABYTE, uint8)
        kernel.cluster.dma[engine].copy(source, target, priority=priority)
    alone = 10_000
    assert [each.end - LAUNCH - HBM_LATENCY for each in timeline(kernel)] == pytest.approx(
        [end * alone for end in ends], abs=3 * BURST / 1000
    )


@pytest.mark.parametrize(
    ("placement", "bytes_per_ns", "far_latency"),
    [
        ({"region": 0}, 500, 0),
        ({"stack": 1}, 250, 0),
        ({"region": 1}, 125, 70),
        ({}, 250, 70),  # Half of an interleaved buffer is far.
    ],
)
def test_far_hbm_is_slower_than_near(placement, bytes_per_ns, far_latency):
    kernel = round_kernel(REGIONS)
    source = kernel.device.buffer(MEGABYTE, uint8, **placement)
    with kernel.when(kernel.cluster.index == 0):
        kernel.cluster.dma.copy(source, kernel.cluster.buffer(MEGABYTE, uint8))
    (move,) = timeline(kernel)
    assert move.took == pytest.approx(HBM_LATENCY + far_latency + MEGABYTE / bytes_per_ns, abs=0.1)


@pytest.mark.parametrize(("crossed", "took"), [(False, 2000), (True, 8070)])
def test_a_split_buffer_has_a_part_near_each_cluster(crossed, took):
    kernel = round_kernel(REGIONS)
    source = kernel.device.buffer((2, MEGABYTE), uint8, region="split")
    part = source[(kernel.cluster.index + crossed) % 2]
    kernel.cluster.dma.copy(part, kernel.cluster.buffer(MEGABYTE, uint8))
    assert [each.took for each in timeline(kernel)] == pytest.approx([HBM_LATENCY + took] * 2)


def test_the_host_link_carries_its_rate_each_way_at_once():
    kernel = round_kernel({"host.bandwidth": "50GB/s", "host.latency": "900ns"})
    host = kernel.device.buffer((2, MEGABYTE), uint8, host=True, manual=True)
    hbm = kernel.device.buffer((2, MEGABYTE), uint8, manual=True)
    kernel.device.dma[0].copy(host[0], hbm[0])
    kernel.device.dma[1].copy(hbm[1], host[1])
    expected = 900 + HBM_LATENCY + MEGABYTE / 50
    assert [each.took for each in timeline(kernel)] == pytest.approx([expected] * 2, abs=20)


def test_each_link_of_the_mesh_carries_its_own_rate():
    kernel = round_kernel({"chip.tiles_per_cluster": 4, "noc.mesh_bandwidth": "100B/cycle"})
    tile = kernel.tile
    mine, theirs = tile.buffer(MEGABYTE, uint8), tile.buffer(MEGABYTE, uint8)
    with kernel.when(tile.index < 3):
        tile.dma.copy(mine, theirs.at(tile=tile.index + 1))
    assert [each.took for each in timeline(kernel)] == pytest.approx([MEGABYTE / 100] * 3)


def test_the_decode_profile_slows_arithmetic_and_saves_its_energy_but_not_a_stream():
    systems = [
        maiaray.load_system("maia200", {"control.launch": 0}, profile)
        for profile in ("prefill", "decode")
    ]
    fast, slow = (timed(multiplying(system, "fp8", turns=10)) for system in systems)
    assert slow.time_s == pytest.approx(fast.time_s / 0.7, rel=1e-4)
    voltage = 0.5 + 0.5 * 0.7
    saved = slow.energy_by_part_j["arithmetic"] / fast.energy_by_part_j["arithmetic"]
    assert saved == pytest.approx(voltage**2)
    fast, slow = (timed(streaming(system, turns=10)) for system in systems)
    assert slow.time_s == pytest.approx(fast.time_s, rel=1e-3)
    assert slow.energy_j < fast.energy_j


def test_each_cluster_has_its_own_clock():
    kernel = round_kernel({"chip.clusters": 2, "clock.cluster_percent": [100, 40]})
    busy(kernel, 1000)
    assert [each.took for each in timeline(kernel)] == [1000, 2500]


@pytest.mark.parametrize(
    ("overrides", "bytes_per_ns"),
    [(SLOW_HBM | {"clock.memory": "25%"}, 250), ({"clock.network": "250MHz"}, 2048 / 4)],
)
def test_hbm_and_the_global_network_have_their_own_clocks(overrides, bytes_per_ns):
    kernel = round_kernel(overrides)
    kernel.cluster.dma.copy(*(u.buffer(MEGABYTE, uint8) for u in (kernel.device, kernel.cluster)))
    busy(kernel, 1000)
    move, multiply = timeline(kernel)
    assert move.took == pytest.approx(HBM_LATENCY + MEGABYTE / bytes_per_ns, abs=0.1)
    assert multiply.took == 1000


@pytest.mark.parametrize("depth", [1, 2, 8])
def test_a_deeper_queue_hides_more_of_hbms_latency(depth):
    kernel = round_kernel(SLOW_HBM | {"control.queue_depth": depth})
    source, target = kernel.device.buffer(1000, uint8), kernel.cluster.buffer((64, 1000), uint8)
    for turn in kernel.loop(64):
        kernel.cluster.dma.copy(source, target[turn])
    round_trip = ISSUE + 1 + HBM_LATENCY
    assert nanoseconds(kernel) == pytest.approx(64 / depth * round_trip + (depth - 1) * ISSUE)


@pytest.mark.parametrize(("depth", "exposed"), [(1, 10), (2, 1)])
def test_a_queue_of_one_exposes_every_issue(depth, exposed):
    kernel = round_kernel({"control.queue_depth": depth})
    for _ in kernel.loop(10):
        busy(kernel, TENSOR_STARTUP + 70)
    assert nanoseconds(kernel) == pytest.approx(10 * (TENSOR_STARTUP + 70) + exposed * ISSUE)
