"""Whole commands as a user runs them: wall time, and the memory of all their processes."""

import contextlib
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from typing import Any

import psutil

from benchmarks.report import Figure
from maiaray.models.loading.source import fetch_model

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT = "The planets of the solar system are Mercury, Venus,"


def run_command(*arguments: str) -> tuple[float, int, dict[str, Any]]:
    with tempfile.TemporaryDirectory() as folder:
        return timed_process(*arguments, "--out", folder)


def timed_process(*arguments: str) -> tuple[float, int, dict[str, Any]]:
    return timed_module("maiaray", *arguments, "--json")


def timed_module(*arguments: str) -> tuple[float, int, dict[str, Any]]:
    """Seconds, peak bytes and the result. Pages that processes share count once for each."""
    with tempfile.TemporaryFile() as output:
        command = [sys.executable, "-m", *arguments]
        start = time.perf_counter()
        process, peak_bytes = psutil.Popen(command, stdout=output), 0
        while process.poll() is None:
            with contextlib.suppress(psutil.Error):
                family = [process, *process.children(recursive=True)]
                peak_bytes = max(peak_bytes, sum(each.memory_info().rss for each in family))
            time.sleep(0.05)
        seconds = time.perf_counter() - start
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, command)
        output.seek(0)
        return seconds, peak_bytes, json.load(output)


def measure() -> Iterator[Figure]:
    fetch_model(MODEL, progress=sys.stderr.isatty())
    seconds, peak_bytes, result = run_command(
        "generate", MODEL, "--prompt", PROMPT, "--max-new-tokens", "12", "--tp", "4"
    )
    note = f"{result['sync_rounds']:,} rounds"
    yield Figure("The README's generation: time", seconds, "s", at_most=60, note=note)
    yield Figure("The README's generation: memory", peak_bytes / 1e9, "GB", at_most=4)
    seconds, peak_bytes, result = run_command("estimate", "qwen2.5-7b", "--context", "16384")
    note = f"{result['instructions']:,} instructions"
    yield Figure("Qwen 2.5 7B decode estimate: time", seconds, "s", at_most=5, note=note)
    yield Figure("Qwen 2.5 7B decode estimate: memory", peak_bytes / 1e6, "MB", at_most=500)
    seconds, peak_bytes, result = run_command("gemm", "16384", "16384", "16384")
    note = f"{result['flops_per_s'] / result['peak_flops_per_s']:.1%} of peak"
    yield Figure("A 16384-cubed multiply: time", seconds, "s", at_most=5, note=note)
    yield Figure("A 16384-cubed multiply: memory", peak_bytes / 1e6, "MB", at_most=1000)
