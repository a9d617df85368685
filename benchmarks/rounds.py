"""Synchronisation rounds per small direct all-reduce, on four actors with uneven compute."""

import tempfile
from collections.abc import Iterator

import numpy as np

import maiaray
from benchmarks.report import Figure
from maiaray.emulator.runtime.ray.embedded import embedded_ray
from maiaray.lang import Kernel, bf16, fp32, int32

CHIPS, ALL_REDUCES, ELEMENTS = 4, 200, 576


def all_reduces(early: bool) -> Kernel:
    """The compute is 5 to 20 us of multiplies of about 0.15 us each, drawn per chip and turn."""
    kernel = Kernel(chips=CHIPS)
    system, device, cluster, tile = kernel.system, kernel.device, kernel.cluster, kernel.tile
    side, depth = 128, 128
    cycles = system.tensor.startup_cycles + side * side * depth // (
        system.tensor.rows * system.tensor.columns * system.tensor.depth_bf16
    )
    seconds = np.random.default_rng(0).uniform(5e-6, 20e-6, (CHIPS, ALL_REDUCES))
    counts = np.rint(seconds * system.clock.compute_hz / cycles).astype(int)
    schedule = kernel.input("multiplies", counts, int32, per_chip=True, control=True)

    own = cluster.buffer(ELEMENTS, bf16, manual=True)
    inbox = cluster.buffer((CHIPS - 1, ELEMENTS), bf16, manual=True)
    terms = tile.buffer((CHIPS - 1, ELEMENTS), bf16, manual=True)
    total = tile.buffer((1, ELEMENTS), bf16, manual=True)
    operand = tile.buffer((side, depth), bf16, manual=True)
    product = tile.buffer((side, side), fp32, manual=True)
    sendable, received = device.semaphore(), device.semaphore()
    receivable = device.semaphore(initial=(CHIPS - 1) * early)
    fetched, reduced = tile.semaphore(), tile.semaphore(initial=1)

    for turn in kernel.loop(ALL_REDUCES):
        with kernel.when(cluster.index + tile.index == 0):
            tile.tensor.sync(wait=reduced)
            for _ in kernel.loop(kernel.load(schedule[turn], 0, int(counts.max()))):
                tile.tensor.multiply(operand, operand, product)
            ready = [sendable.give(CHIPS - 1), receivable.give((CHIPS - 1) * (not early))]
            tile.tensor.sync(signal=ready)
            freed = receivable.give((CHIPS - 1) * early)
            tile.dma.copy(inbox, terms, wait=received.take(CHIPS - 1), signal=[fetched, freed])
            tile.vector.run(lambda x: x.sum(0), terms, total, wait=fetched, signal=reduced)
        for distance in range(1, CHIPS):
            source, target = (kernel.rank - distance) % CHIPS, (kernel.rank + distance) % CHIPS
            slot = inbox.at(cluster=0)[distance - 1]
            device.network.receive(slot, source, wait=receivable, signal=received)
            device.network.send(own.at(cluster=0), target, wait=sendable)
    return kernel


def measure() -> Iterator[Figure]:
    with embedded_ray():
        for early in (False, True):
            with tempfile.TemporaryDirectory() as folder:
                result = maiaray.run(
                    all_reduces(early), values=False, actors="per-chip", detail="ops", out=folder
                )
            yield Figure(
                f"Rounds per all-reduce, receives started {'early' if early else 'with the sends'}",
                result.sync_rounds / ALL_REDUCES,
                "rounds",
                at_most=8,
                note=f"one every {result.time_s / ALL_REDUCES * 1e6:.1f} us",
            )
