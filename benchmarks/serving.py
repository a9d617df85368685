"""Replaying and planning for Llama 3.1 70B, from a cold cache.

AZURE_LOG may name the Azure conversation log of 2023. Otherwise one of its shape is drawn.
"""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.commands import run_command
from benchmarks.report import Figure

MODEL = "llama-3.1-70b"
VIDUR_REQUESTS_PER_S = 530
"""Vidur 7d47513 on that log's first 1,000 requests and one replica, on another machine."""


def write_log(path: Path, count: int) -> str:
    random = np.random.default_rng(0)
    columns = {
        "arrival_s": np.cumsum(random.exponential(1 / 5.53, count)).round(6),
        "input_tokens": random.lognormal(6.7, 0.85, count).clip(2, 14_050).astype(int),
        "output_tokens": random.lognormal(5.1, 0.75, count).clip(7, 1000).astype(int),
    }
    csv.write_csv(pa.table(columns), path)
    return str(path)


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log = os.environ.get("AZURE_LOG") or write_log(folder / "hour.csv", 19_366)
        serve = ("serve", MODEL, "--tp", "4", "--cache", str(folder / "serve"), "--requests")
        cold_s, _, cold = run_command(*serve, log)
        note = f"{cold['emulations']} shapes, with the replay"
        yield Figure("Filling the cache for 70B on 4 chips", cold_s, "s", at_most=60, note=note)
        for what, limit in (("all", ()), ("the first 1,000", ("--limit", "1000"))):
            *_, warm = run_command(*serve, log, *limit)
            rate = warm["completed"] / warm["wall_s"]
            times, note = rate / VIDUR_REQUESTS_PER_S, f"{rate:,.0f} a second; Vidur's on record"
            yield Figure(f"Requests a second against Vidur: {what}", times, "x", 5, note=note)

        million = write_log(folder / "days.csv", 10**6)
        run_command(*serve, million)
        *_, tenth = run_command(*serve, million, "--limit", "100000")
        seconds, peak_bytes, whole = run_command(*serve, million)
        note = f"{seconds:.0f} s, {whole['steps']:,} steps"
        yield Figure("A million requests: memory", peak_bytes / 1e9, "GB", at_most=2, note=note)
        growth = whole["wall_s"] / tenth["wall_s"]
        yield Figure("A million requests: time against 100,000", growth, "x", at_most=12)

        targets = ("--ttft", "2s", "--tpot", "30ms", "--cache", str(folder / "plan"))
        seconds, _, plan = run_command("plan", MODEL, "--requests", log, "--chips", "48", *targets)
        note = f"{plan['candidates']} deployments, {plan['replays']} replays"
        yield Figure("A plan for 70B on 48 chips, from cold", seconds, "s", at_most=600, note=note)
