"""What a trace costs to record, and to report."""

import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import maiaray
from benchmarks.commands import timed_process
from benchmarks.report import Figure

STEP = {"model": "llama-3.1-70b", "tp": 4, "batch": 112}
"""Some ten million instructions."""
PAIRS = 5


def seconds_of(detail: str, command, *given, **options) -> float:
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        command(*given, **options, detail=detail, fast_forward=False, out=folder)
        return time.process_time() - start


def measure() -> Iterator[Figure]:
    for name, *run, options in (
        ("a decode step", maiaray.estimate, "llama-3.1-8b", {"tp": 4, "batch": 32}),
        (
            "a ring",
            maiaray.collective,
            "all-reduce",
            {"chips": 128, "size": "64MiB", "algorithm": "ring"},
        ),
    ):
        seconds_of("summary", *run, **options)
        ratios = [
            seconds_of("ops", *run, **options) / seconds_of("summary", *run, **options)
            for _ in range(PAIRS)
        ]
        added = 100 * (statistics.median(ratios) - 1)
        yield Figure(f"The default detail adds, to {name}", added, "%", at_most=15)
    with tempfile.TemporaryDirectory() as folder:
        run = maiaray.estimate(**STEP, detail="instructions", out=folder)
        seconds, peak_bytes, _ = timed_process("report", folder)
        what, size_bytes = (
            "Reporting 10 million instructions",
            Path(folder, "report.html").stat().st_size,
        )
        yield Figure(f"{what}: time", seconds, "s", at_most=30, note=f"{run.instructions:,}")
        yield Figure(f"{what}: memory", peak_bytes / 1e9, "GB", at_most=2)
        yield Figure(f"{what}: HTML", size_bytes / 1e6, "MB", at_most=20)
