"""Instructions per second against SimPy, on the same program of queues and semaphores.

In every tile a DMA fills two slots, the tensor unit works on them, and the vector processor
frees them. SimPy gets the bare queues, with each instruction's duration handed to it. Our time
covers the whole of `maiaray.run`: building, control processors, bandwidth, digest and trace.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator

import pyarrow as pa
import simpy

import maiaray
from benchmarks.report import Figure
from maiaray.lang import Kernel, bf16

OUR_TURNS, SIMPY_TURNS, PAIRS = 20_000, 1_000, 11


def pipeline(turns: int) -> Kernel:
    kernel = Kernel()
    tile = kernel.tile
    source = kernel.cluster.buffer((32, 32), bf16, manual=True)
    block, product = (tile.buffer((32, 32), bf16, manual=True) for _ in range(2))
    free, loaded, done = tile.semaphore(initial=2), tile.semaphore(), tile.semaphore()
    for _ in kernel.loop(turns):
        tile.dma.copy(source, block, wait=free, signal=loaded)
        tile.tensor.multiply(block, block, product, wait=loaded, signal=done)
        tile.vector.run(lambda x: x + 1, product, product, wait=done, signal=free)
    return kernel


def durations_ps() -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        maiaray.run(pipeline(1), values=False, out=folder)
        rows = pa.ipc.open_file(f"{folder}/instructions.arrow").read_all().to_pylist()
    return [row["end_ps"] - row["start_ps"] for row in rows if row["unit"] == 0]


def our_rate() -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.perf_counter()
        kernel = pipeline(OUR_TURNS)
        result = maiaray.run(kernel, values=False, checks=False, detail="ops", out=folder)
        return result.instructions / (time.perf_counter() - start)


def simpy_rate(durations: list[int], tiles: int) -> float:
    start = time.perf_counter()
    world = simpy.Environment()
    retired = 0

    def queue(wait, duration, signal):
        nonlocal retired
        for _ in range(SIMPY_TURNS):
            yield wait.get(1)
            yield world.timeout(duration)
            signal.put(1)
            retired += 1

    for _ in range(tiles):
        ring = [simpy.Container(world, init=count) for count in (2, 0, 0)]
        for stage, duration in enumerate(durations):
            world.process(queue(ring[stage], duration, ring[(stage + 1) % 3]))
    world.run()
    return retired / (time.perf_counter() - start)


def measure() -> Iterator[Figure]:
    durations, tiles = durations_ps(), maiaray.load_system().chip.tiles
    pairs = [(our_rate(), simpy_rate(durations, tiles)) for _ in range(PAIRS)]
    ours, theirs = (statistics.median(rates) / 1e6 for rates in zip(*pairs, strict=True))
    yield Figure(
        "Instructions per second, against SimPy",
        statistics.median(a / b for a, b in pairs),
        "times",
        at_least=20,
        note=f"{ours:.2f} against {theirs:.3f} million",
    )
