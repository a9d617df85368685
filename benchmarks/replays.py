"""Large replays, and what a transport in Python costs."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import maiaray
from benchmarks.commands import run_command
from benchmarks.report import Figure
from tests.helpers.chakra_writer import COMPUTE, collective, node, write_trace

FLOWS, LAYERS, RANKS = 100_000, 1000, 16


def flows_file(folder: Path) -> Path:
    random = np.random.default_rng(0)
    ends, starts = random.integers(0, 1024, (2, FLOWS)), random.integers(0, 10**6, FLOWS)
    rows = (f"{a},{b},65536,{start}" for a, b, start in zip(*ends, starts, strict=True))
    (folder / "flows.csv").write_text("\n".join(["source,target,size,start_ns", *rows]))
    return folder / "flows.csv"


def trace_file(folder: Path) -> Path:
    def layers(rank: int) -> Iterator[bytes]:
        for first in range(0, 2 * LAYERS, 2):
            yield node(first + 1, COMPUTE, after=[first] * (first > 0), num_ops=10**10)
            yield collective(first + 2, "all-reduce", 1 << 20, [first + 1], pg_name=rank // 4)

    return write_trace(folder, [list(layers(rank)) for rank in range(RANKS)])


def permutation_s(transport: str | None) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {"overrides": ["fabric.train_packets=1"], "detail": "summary", "out": folder}
        start = time.process_time()
        maiaray.traffic("permutation", chips=128, size="8MiB", transport=transport, **options)
        return time.process_time() - start


def measure() -> Iterator[Figure]:
    cases = {f"{FLOWS:,} flows": flows_file, f"{2 * LAYERS * RANKS:,} Chakra nodes": trace_file}
    for what, write in cases.items():
        with tempfile.TemporaryDirectory() as folder:
            seconds, peak_bytes, _ = run_command("replay", str(write(Path(folder))))
        yield Figure(f"Replay of {what}", seconds, "s", None, 60, f"{peak_bytes / 1e9:.2f} GB")
    marks = "workloads/transports/marks.py"
    ratios = sorted(permutation_s(marks) / permutation_s(None) for _ in range(3))
    yield Figure("A transport in Python, against the built-in one", ratios[1], "times")
