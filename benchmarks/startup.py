"""The commands that should answer at once."""

import statistics
import subprocess
import sys
import time
from collections.abc import Iterator

from benchmarks.report import Figure

RUNS = 9


def seconds_of(argument: str) -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-m", "maiaray", argument], capture_output=True, check=True)
    return time.perf_counter() - start


def measure() -> Iterator[Figure]:
    for argument, most_s in (("--help", 0.3), ("system", 1)):
        seconds = statistics.median(seconds_of(argument) for _ in range(RUNS))
        yield Figure(f"maiaray {argument}", seconds, "s", at_most=most_s)
