"""Packets per second against htsim.

Set HTSIM to the path of an `htsim_eqds` binary to run it beside us.
"""

import os
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import maiaray
from benchmarks.commands import run_command
from benchmarks.report import Figure, medians

CHIPS, SIZE_BYTES, PACKETS, PAIRS = 128, 16 << 20, 128 * 4096, 7
RECORDED_HTSIM_PER_S = 113_000
"""Of htsim 841d9e7, on another machine."""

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


def measure() -> Iterator[Figure]:
    binary = os.environ.get("HTSIM")
    ours, theirs, ratio = medians(
        (our_rate(), htsim_rate(binary) if binary else RECORDED_HTSIM_PER_S) for _ in range(PAIRS)
    )
    flags = (f"--chips={CHIPS}", f"--size={SIZE_BYTES}", "--set=fabric.train_packets=1")
    _, peak_bytes, _ = run_command("traffic", "permutation", *flags, "--detail=summary")
    sides = {"ours": f"{ours:,.0f}/s", "against": f"{theirs:,.0f}/s", "peak_bytes": peak_bytes}
    note = "" if binary else "htsim's as recorded"
    yield Figure("Single packets per CPU second / htsim", ratio, "x", 5, note=note, **sides)
