"""`maiaray export`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from maiaray.cli.options import JsonOption
from maiaray.cli.output import show
from maiaray.errors import InputError

if TYPE_CHECKING:
    from maiaray.api.export import Export


def export(
    run: Annotated[str, Argument(help="A run's folder.")],
    kind: Annotated[
        str, Option("--format", metavar="perfetto|parquet", help="A timeline, or the tables.")
    ] = "perfetto",
    out: Annotated[
        Path | None, Option(metavar="PATH", help="By default in the run's folder.")
    ] = None,
    chips: Annotated[str | None, Option(metavar="0,4-7", help="Only these chips.")] = None,
    start: Annotated[str | None, Option(metavar="TIME", help="Only from then, as 20us.")] = None,
    end: Annotated[str | None, Option(metavar="TIME", help="Only until then.")] = None,
    max_events: Annotated[
        int | None, Option(metavar="N", help="Refuse more than this; by default 2,000,000.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Write a run as a timeline for Perfetto, or as Parquet files."""
    from maiaray.api import export

    chosen: Any = kind
    numbers = None if chips is None else _numbers(chips)
    result = export.export(
        run, chosen, out=out, chips=numbers, start=start, end=end, max_events=max_events
    )
    show(result, as_json, result.to_json(), _print)


def _numbers(text: str) -> Iterator[int]:
    for part in text.split(","):
        match = re.fullmatch(r"([0-9]{1,9})(?:-([0-9]{1,9}))?", part.strip())
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise InputError(f"--chips takes numbers and ranges, such as 0,4-7, not {text!r}.")
        yield from range(int(match[1]), int(match[2] or match[1]) + 1)


def _print(result: "Export") -> None:
    from maiaray.systems.units import format_bytes

    counts = ", ".join(f"{count:,} {name}" for name, count in result.counts.items() if count)
    print(f"Wrote {result.path} ({format_bytes(result.size_bytes)}): {counts or 'nothing in it'}.")
    if result.partial:
        print("The run is partial: this is what it had recorded.")
    if result.format == "perfetto":
        print("Open it at https://ui.perfetto.dev.")
