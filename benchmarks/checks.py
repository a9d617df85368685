"""What the checks add to a whole `maiaray.run`, in CPU time, with and without them by turns.

The hardest case has no values and the least trace, because then the run itself is cheapest.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import maiaray
from benchmarks.report import Figure
from maiaray.kernels.multiply import multiply
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Kernel, bf16, fp32

EXAMPLES = Path(__file__).parents[1] / "workloads" / "kernels"
PAIRS, MOST_TIMES = 5, 3


def large_multiply(side: int) -> Kernel:
    kernel = Kernel()
    left, right = (kernel.device.buffer((side, side), bf16, persistent=True) for _ in range(2))
    multiply(Workspace(kernel), left, right, kernel.output("product", (side, side), bf16))
    return kernel


def gathering(turns: int) -> Kernel:
    """Ten tiles signal one explicit semaphore, which costs the race check extra rounds."""
    kernel = Kernel()
    cluster, tile = kernel.cluster, kernel.tile
    staged = cluster.buffer((tile.count, 64), fp32, manual=True)
    held, target = (
        tile.buffer(64, fp32),
        kernel.output("target", (cluster.count, tile.count, 64), fp32),
    )
    arrived, drained = cluster.semaphore("arrived"), cluster.semaphore("drained")
    for turn in kernel.loop(turns):
        tile.vector.run(lambda: 1, [], held)
        tile.dma.copy(held, staged[tile.index], wait=drained.reach(turn), signal=arrived)
        cluster.dma.copy(
            staged, target[cluster.index], wait=arrived.take(tile.count), signal=drained
        )
    return kernel


def cpu_s(kernel: Kernel | Path, checks: bool, **options) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        result = maiaray.run(kernel, checks=checks, out=folder, **options)
        spent = time.process_time() - start
    if result.findings:
        raise AssertionError(str(result.findings[0]))
    return spent


def compare(kernel: Kernel | Path, pairs: int, **options) -> tuple[float, str]:
    times = [[cpu_s(kernel, checks, **options) for checks in (True, False)] for _ in range(pairs)]
    checked, unchecked = map(statistics.median, zip(*times, strict=True))
    return statistics.median(a / b for a, b in times), f"{checked:.2f} against {unchecked:.2f} s"


def measure() -> Iterator[Figure]:
    (ratio, note), name = max((compare(path, 3), path.name) for path in EXAMPLES.glob("*.py"))
    what = "Checked against unchecked"
    yield Figure(f"{what}, worst example", ratio, "times", None, MOST_TIMES, f"{note}, {name}")
    for name, kernel in (
        ("8192-cubed multiply", large_multiply(8192)),
        ("gather", gathering(5000)),
    ):
        for detail in ("instructions", "summary"):
            ratio, note = compare(kernel, PAIRS, values=False, detail=detail)
            note = f"{note}, no values, --detail {detail}"
            yield Figure(f"{what}, {name}", ratio, "times", None, MOST_TIMES, note)
