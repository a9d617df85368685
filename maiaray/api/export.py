"""A run in the formats of other tools."""

import os
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Unpack

import pyarrow.parquet as pq

from maiaray.analysis.atomic_files import drafted
from maiaray.analysis.perfetto.scope import Scope, ServingClock
from maiaray.analysis.perfetto.writer import write_perfetto
from maiaray.analysis.trace_reader import TraceReader
from maiaray.api.open_run import AnyRun, files_of
from maiaray.api.options.commands import ExportOptions
from maiaray.api.options.conversions import chips_in, require_time_ps
from maiaray.api.options.registry import takes_options
from maiaray.api.session.result import JsonResult
from maiaray.errors import InputError

_NAMES = {"perfetto": "trace.perfetto.json", "parquet": "parquet"}
_MAX_EVENTS = 2_000_000
_GROUP_ROWS = 1 << 17


@dataclass(frozen=True, kw_only=True)
class Export(JsonResult):
    format: str
    path: str
    """Perfetto's file, or the folder of Parquet files."""
    size_bytes: int
    partial: bool
    """The run did not end."""
    counts: dict[str, int]
    """Perfetto's `events`, `slices` and `arrows`; or each table's rows."""


@takes_options("export")
def export(
    run: AnyRun,
    format: Literal["perfetto", "parquet"] = "perfetto",  # noqa: A002
    **options: Unpack[ExportOptions],
) -> Export:
    """Write a run for Perfetto, or as Parquet. An earlier export there is replaced.

    `start` and `end` are modelled times, in seconds or with a unit.
    """
    if format not in _NAMES:
        raise InputError(f"--format takes {' or '.join(_NAMES)}, not {format!r}.")
    trace, out = files_of(run), options.pop("out")
    path = trace.folder / _NAMES[format] if out is None else Path(os.path.expanduser(out))  # noqa: PTH111
    if format == "parquet":
        if any(each is not None for each in options.values()):
            raise InputError(
                "--chips, --start, --end and --max-events are for Perfetto. Parquet has every row."
            )
        counts = _write_parquet(trace, path)
        files = [path / f"{name}.parquet" for name in counts]
    else:
        if path.name == "run.json" or path.suffix == ".arrow":
            raise InputError(f"{path} is named like a run's own file. Choose another with --out.")
        events = write_perfetto(trace, path, _scope(trace, options))
        counts = {"events": events.count, "slices": events.slices, "arrows": events.arrows}
        files = [path]
    size_bytes = sum(each.stat().st_size for each in files)
    return Export(
        format=format, path=str(path), size_bytes=size_bytes, partial=trace.partial, counts=counts
    )


def _scope(trace: TraceReader, options: ExportOptions) -> Scope:
    chips, start, end = options["chips"], options["start"], options["end"]
    start_ps = 0 if start is None else require_time_ps("--start", start)
    end_ps = None if end is None else require_time_ps("--end", end)
    if end_ps is not None and end_ps <= start_ps:
        raise InputError("--end must be later than --start.")
    if isinstance(chips, str):
        chips = chips_in(chips, "numbers and ranges, such as 0,4-7")
    chosen = None if chips is None else _chosen(trace, chips)
    return Scope(
        chosen, start_ps, end_ps, options["max_events"] or _MAX_EVENTS, ServingClock(trace)
    )


def _chosen(trace: TraceReader, chips: Iterable[int]) -> tuple[int, ...]:
    own, chosen = set(trace.description["chips"]), set()
    if not trace.description["launches"] and not trace.partial:
        raise InputError(
            "--chips has nothing to choose from: no chip ran. In serve, give --values."
        )
    for chip in chips if isinstance(chips, Iterable) else [chips]:
        if chip not in own:
            raise InputError(
                f"--chips: {chip!r} is not in this run, whose {len(own)} chips are numbered "
                f"from {min(own, default=0)} to {max(own, default=0)}."
            )
        chosen.add(int(chip))
    if not chosen:
        raise InputError("--chips names no chip.")
    return tuple(chosen)


def _write_parquet(trace: TraceReader, folder: Path) -> dict[str, int]:
    """Gives each table's rows. No file appears unless all were written."""
    rows = dict.fromkeys(trace.tables, 0)
    with ExitStack() as stack:
        for name in rows:
            draft = stack.enter_context(drafted(folder / f"{name}.parquet"))
            with pq.ParquetWriter(str(draft), trace.schema(name), compression="zstd") as writer:
                for group in trace.pieces(name, least_rows=_GROUP_ROWS):
                    writer.write_table(group)
                    rows[name] += group.num_rows
    return rows
