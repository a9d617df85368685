"""A critical path: stretches of time that follow each other from a run's start to its end."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from maiaray.analysis.trace_reader import TraceReader

CAUSES = (
    *("tensor unit", "vector processor", "HBM", "on-chip network", "control"),
    *("link", "congestion", "retransmission"),
)
NETWORK = CAUSES[-3:]
LAUNCH = "launch"

SCHEMA = pa.schema(
    [
        *((name, pa.int64()) for name in ("start_ps", "end_ps")),
        ("cause", pa.string()),
        *((name, pa.int32()) for name in ("chip", "launch")),
        ("instruction", pa.int64()),
        *((name, pa.string()) for name in ("operation", "file")),
        ("line", pa.int32()),
        ("link", pa.string()),
    ]
)


@dataclass(frozen=True)
class CriticalPath:
    segments: pa.Table
    """In the order of time, with `SCHEMA`."""
    exact: bool
    """Whether it comes from instructions. If not, causes are estimated from operations' counts."""
    by_nodes: bool = False
    """From the nodes of a replay, which records no instructions."""

    @property
    def total_ps(self) -> int:
        return sum(self.time_by("cause").values())

    def time_by(self, *columns: str, causes: Sequence[str] = CAUSES) -> dict[Any, int]:
        """Picoseconds, most first, by a column's value or by a tuple of several. Without nulls."""
        table = self.segments.filter(pc.is_in(self.segments["cause"], pa.array(causes)))
        times = table.select(columns).append_column(
            "ps", pc.subtract(table["end_ps"], table["start_ps"])
        )
        sums = times.drop_null().group_by(columns, use_threads=False).aggregate([("ps", "sum")])
        order = [("ps_sum", "descending"), *((column, "ascending") for column in columns)]
        rows = sums.sort_by(order).to_pylist()
        key_of = itemgetter(*columns)
        return {key_of(row): row["ps_sum"] for row in rows}

    def named_times(self, column: str) -> dict[str, int]:
        """The same by one column, as text. A line is named with its file."""
        if column == "line":
            return {
                f"{file}:{line}": ps for (file, line), ps in self.time_by("file", "line").items()
            }
        return {str(key): ps for key, ps in self.time_by(column).items()}


def launch_spans(trace: TraceReader, last_ps: int) -> list[tuple[int, int]]:
    """Each launch's start and end. One that did not finish ends at `last_ps`, or is empty."""
    starts = [each["start_ps"] for each in trace.description["launches"]]
    ends = [each.get("end_ps", last_ps) for each in trace.description["launches"]]
    return [(start, max(start, end)) for start, end in zip(starts, ends, strict=True)]
