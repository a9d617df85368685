"""Packets per second against htsim, and all-reduces up to the whole pod.

Set HTSIM to the path of an `htsim_eqds` binary to run it beside us.
"""

import os
import resource
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import maiaray
from benchmarks.commands import run_command
from benchmarks.report import Figure

CHIPS, SIZE_BYTES, PACKETS, PAIRS = 128, 16 << 20, 128 * 4096, 9
RECORDED_HTSIM_PER_S, RECORDED_ASTRA_SIM_S = 113_000, 13.7
"""Of htsim 841d9e7 and ASTRA-sim c459ab6, on another machine."""

HTSIM_FLAGS = (
    "-nodes 128 -tiers 2 -linkspeed 400000 -mtu 4160 -strat ecmp_host -paths 64 -cwnd 128 "
    "-q 100 -end 5000 -tm flows"
)


def our_rate() -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {"overrides": ["fabric.train_packets=1"], "detail": "summary", "out": folder}
        command, start = maiaray.traffic, time.process_time()
        result = command("permutation", chips=CHIPS, size=SIZE_BYTES, **options)
        return result.data_packets / (time.process_time() - start)


def htsim_rate(binary: str) -> float:
    order = np.random.default_rng(0).permutation(CHIPS)
    flows = [
        f"{order[n]}->{order[n - 1]} id {n + 1} start 0 size {SIZE_BYTES}" for n in range(CHIPS)
    ]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "flows").write_text(
            "\n".join([f"Nodes {CHIPS}", f"Connections {CHIPS}", *flows, ""])
        )
        start = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [Path(binary).resolve(), *HTSIM_FLAGS.split()]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
    if done.stdout.count(" finished at ") != CHIPS:
        raise AssertionError("htsim did not finish every flow")
    return PACKETS / (sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - start)


def all_reduce(chips: int, *flags: str) -> tuple[float, int, str]:
    seconds, peak_bytes, result = run_command(
        "collective", "all-reduce", "--size", "64MiB", "--chips", str(chips), *flags
    )
    return seconds, peak_bytes, f"{result['algorithm']}, {result['instructions']:,} instructions"


def measure() -> Iterator[Figure]:
    binary = os.environ.get("HTSIM")
    pairs = [
        (our_rate(), htsim_rate(binary) if binary else RECORDED_HTSIM_PER_S) for _ in range(PAIRS)
    ]
    ours, theirs = map(statistics.median, zip(*pairs, strict=True))
    note = f"{ours:,.0f} against {theirs:,.0f}, {'side by side' if binary else 'as recorded'}"
    ratio = statistics.median(a / b for a, b in pairs)
    yield Figure("Single packets per CPU second, against htsim", ratio, "times", 3, note=note)
    seconds, _, note = all_reduce(1024, "--algorithm", "ring")
    what = "Ring of 1,024, against ASTRA-sim as recorded"
    yield Figure(what, seconds / RECORDED_ASTRA_SIM_S, "times", None, 3, f"{seconds:.0f} s, {note}")
    for system, chips, most_s, most_gb in (("maia200", 6144, 120, 4), ("maia300", 12288, 300, 8)):
        seconds, peak_bytes, note = all_reduce(chips, "--system", system)
        yield Figure(f"All-reduce on {chips:,} chips: time", seconds, "s", None, most_s, note)
        yield Figure(
            f"All-reduce on {chips:,} chips: memory", peak_bytes / 1e9, "GB", None, most_gb
        )
