"""How long the whole validation takes."""

from collections.abc import Iterator

from benchmarks.commands import run_command
from benchmarks.report import Figure


def measure() -> Iterator[Figure]:
    seconds, peak_bytes, result = run_command("validate")
    note = f"{len(result['rows'])} rows, {peak_bytes / 1e9:.2f} GB"
    yield Figure("Validating against the published figures", seconds, "s", at_most=600, note=note)
