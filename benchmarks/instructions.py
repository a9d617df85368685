"""Instructions per second against SimPy, which runs bare queues and semaphores.

In every tile a DMA fills two slots, the tensor unit works on them, and the vector processor
frees them. SimPy is handed each instruction's duration. We run that program, and real decode steps.
Our time covers building the program, control processors, bandwidth, the digest and the trace.
Modelled instructions include those that are skipped; the other rates are without fast-forward.
"""

import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
import simpy

import maiaray
from benchmarks.commands import run_command
from benchmarks.report import Figure, medians
from maiaray.lang import Kernel, bf16

OUR_TURNS, SIMPY_TURNS, PAIRS = 20_000, 1_000, 5
LEAST_EXECUTED = 16
"""Times SimPy's rate. Release 0.1.0 had this on the slowest machine, and it must not fall."""
STEPS = {
    "Llama 3.1 70B, 4 chips": ("llama-3.1-70b", "--tp=4", "--batch=32", "--context=2048"),
    "Llama 3.1 8B, 1 chip": ("llama-3.1-8b", "--batch=32", "--context=16384"),
}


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
        result = maiaray.run(
            kernel, values=False, checks=False, detail="ops", fast_forward=False, out=folder
        )
        return result.instructions / (time.perf_counter() - start)


def step_rate(step: tuple[str, ...], peaks: list[int]) -> float:
    _, peak_bytes, result = run_command("estimate", *step)
    peaks.append(peak_bytes)
    return result["instructions"] / result["wall_s"]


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

    def against(what: str, rates: Iterable[float], least: int) -> Figure:
        ours, theirs, ratio = medians((rate, simpy_rate(durations, tiles)) for rate in rates)
        sides = {"ours": f"{ours / 1e6:.2f} M/s", "against": f"{theirs / 1e6:.3f} M/s"}
        return Figure(f"Instructions, {what} / SimPy", ratio, "x", least, **sides)

    cases = [(f"modelled, {name}", step, 100) for name, step in list(STEPS.items())[:1]]
    cases += [(name, (*step, "--no-fast-forward"), LEAST_EXECUTED) for name, step in STEPS.items()]
    for name, step, least in cases:
        peaks: list[int] = []
        figure = against(name, (step_rate(step, peaks) for _ in range(PAIRS)), least)
        yield replace(figure, peak_bytes=max(peaks))
    yield against("SimPy's own program", (our_rate() for _ in range(PAIRS)), 20)
