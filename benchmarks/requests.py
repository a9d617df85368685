"""Replaying a log for Llama 3.1 70B on 4 chips, against Vidur.

AZURE_LOG may name the Azure conversation log of 2023. Otherwise one of its shape is drawn.
"""

import os
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import csv

from benchmarks.commands import run_command
from benchmarks.report import Figure

MODEL = "llama-3.1-70b"
RELEASE_FILLING_S = 17
"""What release 0.1.0 took more from a cold cache than from a warm one, on another machine."""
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


def hour_of_requests(folder: Path) -> str:
    return os.environ.get("AZURE_LOG") or write_log(folder / "hour.csv", 19_366)


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as cache:
        log = hour_of_requests(Path(cache))
        serve = ("serve", MODEL, "--tp=4", "--cache", cache, "--requests", log)
        cold_s, peak_bytes, cold = run_command(*serve)
        filling_s = cold_s - run_command(*serve)[0]
        note = f"{cold['emulations']} shapes; the release's as recorded"
        sides = {"ours": f"{filling_s:.1f} s", "against": f"{RELEASE_FILLING_S} s", "note": note}
        ratio, what = RELEASE_FILLING_S / filling_s, "Filling the cost cache: quicker by"
        yield Figure(what, ratio, "x", at_least=4, peak_bytes=peak_bytes, **sides)
        for what, limit in (("the whole log", ()), ("its first 1,000", ("--limit=1000",))):
            runs = [run_command(*serve, *limit) for _ in range(3)]
            rate = statistics.median(each["completed"] / each["wall_s"] for *_, each in runs)
            yield Figure(
                f"Requests a second, {what} / Vidur",
                rate / VIDUR_REQUESTS_PER_S,
                "x",
                at_least=10,
                note="Vidur's as recorded",
                ours=f"{rate:,.0f}/s",
                against=f"{VIDUR_REQUESTS_PER_S}/s",
                peak_bytes=runs[-1][1],
            )
