"""A million requests, and a plan from a cold cache, for Llama 3.1 70B."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

from benchmarks.commands import run_command
from benchmarks.report import Figure
from benchmarks.requests import MODEL, hour_of_requests, write_log


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        log = hour_of_requests(folder)
        serve = ("serve", MODEL, "--tp", "4", "--cache", str(folder / "serve"), "--requests")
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
