"""A ring all-reduce against ASTRA-sim.

Set ASTRA_SIM to the path of an `AstraSim_Analytical_Congestion_Aware` binary to run it beside us.
"""

import json
import os
import re
import resource
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import run_command
from benchmarks.report import Figure, medians
from tests.helpers.chakra_writer import collective, write_trace

CHIPS, SIZE_BYTES, CHUNKS, PAIRS = 1024, 64 << 20, 4, 3
RECORDED_ASTRA_SIM_S = 13.7
"""Of ASTRA-sim c459ab6, on another machine."""


def astra_sim_s(binary: str, chips: int) -> float:
    settings = {
        "network": {
            "topology": ["Ring"],
            "npus_count": [chips],
            "bandwidth": [50],  # GB/s
            "latency": [500],  # ns
        },
        "system": {
            "all-reduce-implementation": ["ring"],
            "preferred-dataset-splits": CHUNKS,
            "active-chunks-per-dimension": 1,
            "scheduling-policy": "LIFO",
            "collective-optimization": "localBWAware",
            "endpoint-delay": 10,  # ns
            "local-mem-bw": 1600,  # GB/s
        },
        "remote-memory": {"memory-type": "NO_MEMORY_EXPANSION"},
    }
    command = [Path(binary).resolve(), "--workload-configuration=trace"]
    command += [f"--{name}-configuration={name}" for name in settings]
    # It keeps every chip's trace open, which is more files than a shell usually allows.
    allowed, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(allowed, 2 * chips), most))
    with tempfile.TemporaryDirectory() as folder:
        write_trace(Path(folder), [[collective(1, "all-reduce", SIZE_BYTES)]] * chips)
        for name, values in settings.items():
            Path(folder, name).write_text(json.dumps(values))
        start = time.perf_counter()
        done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True)
        seconds = time.perf_counter() - start
    if len(set(re.findall(r"sys\[(\d+)\] finished, [1-9]", done.stdout))) != chips:
        raise AssertionError("ASTRA-sim did not finish on every chip")
    return seconds


def measure() -> Iterator[Figure]:
    binary = os.environ.get("ASTRA_SIM")
    flags = (f"--size={SIZE_BYTES}", f"--chips={CHIPS}", "--algorithm=ring")
    pairs = []
    for _ in range(PAIRS if binary else 1):
        seconds, peak_bytes, _ = run_command("collective", "all-reduce", *flags)
        pairs.append((seconds, astra_sim_s(binary, CHIPS) if binary else RECORDED_ASTRA_SIM_S))
    ours, theirs, ratio = medians(pairs)
    sides = {"ours": f"{ours:.1f} s", "against": f"{theirs:.1f} s", "peak_bytes": peak_bytes}
    what = f"Time of a ring on {CHIPS:,} chips / ASTRA-sim"
    note = "" if binary else "ASTRA-sim's as recorded"
    yield Figure(what, ratio, "x", at_most=1 / 3, note=note, **sides)
