"""The part of a run that is exported."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from maiaray.analysis.columns import integers
from maiaray.analysis.perfetto.clock import ServingClock
from maiaray.analysis.trace_reader import TraceReader
from maiaray.errors import InputError

_PERIODS = {
    "operations": ("start_ps", "end_ps"),
    "instructions": ("start_ps", "end_ps"),
    "messages": ("start_ps", "end_ps"),
    "background": ("start_ps", "end_ps"),
    "flows": ("time_ps", "time_ps"),
    "steps": ("start_ns", "end_ns"),
    "requests": ("arrival_ns", "end_ns"),
    "timeline": ("time_ns", "time_ns"),
}


@dataclass(frozen=True)
class Scope:
    chips: tuple[int, ...] | None
    start_ps: int
    end_ps: int | None
    max_events: int
    clock: ServingClock

    def rows(self, trace: TraceReader, name: str) -> pa.Table:
        batches = list(self._batches(trace, name, None))
        return pa.Table.from_batches(batches, trace.schema(name)).combine_chunks()

    def keep(self, rows: Any, start: str, end: str) -> Any:
        """The rows that overlap the time window, on a chosen chip or on their way to one."""
        rows, unit_ps = self.clock.moved(rows), 1000 if start.endswith("_ns") else 1
        kept = integers(rows[end]) >= -(-self.start_ps // unit_ps)
        if self.end_ps is not None:
            kept &= integers(rows[start]) <= self.end_ps // unit_ps
        ends = [integers(rows[name]) for name in ("chip", "target") if name in rows.schema.names]
        if self.chips is not None and ends:
            kept &= np.isin(ends, (*self.chips, -1)).any(axis=0)
        return rows.filter(kept)

    def require_room(self, events: int) -> None:
        if events > self.max_events:
            raise InputError(
                f"This export would have more than {self.max_events:,} events. Narrow it with "
                "--chips, --start and --end, or raise --max-events."
            )

    def refuse_early(self, trace: TraceReader) -> None:
        """Refuse an export that is too large, reading only a few columns, and stopping early."""
        events = 0
        for name in ("instructions", "operations", "messages", "steps", "requests"):
            if name in trace.tables:
                wanted = {"chip", "target", "launch", *_PERIODS[name]}
                columns = [each for each in trace.schema(name).names if each in wanted]
                for batch in self._batches(trace, name, columns):
                    events += batch.num_rows
                    self.require_room(events)

    def _batches(
        self, trace: TraceReader, name: str, columns: list[str] | None
    ) -> Iterator[pa.RecordBatch]:
        return (self.keep(batch, *_PERIODS[name]) for batch in trace.batches(name, columns))
