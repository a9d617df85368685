"""Puts the launches of `serve --values` at the times of the steps that they carried out.

In the trace they follow one another on a clock of their own, whichever replica ran them.
"""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from maiaray.analysis.columns import Integers, integers
from maiaray.analysis.trace_reader import TraceReader
from maiaray.errors import InputError

_TIMES = ("start_ps", "computing_ps", "addressed_ps", "delivered_ps", "end_ps", "time_ps")
_LATEST_DAYS = 100
"""Picoseconds outgrow 64 bits soon after."""


class ServingClock:
    def __init__(self, trace: TraceReader) -> None:
        self._launches: Integers = np.zeros(0, np.int64)
        if trace.command != "serve" or not trace.has_rows("carried"):
            return
        carried, launches = trace.table("carried"), trace.description["launches"]
        carried = carried.filter(integers(carried["launch"]) < len(launches))
        self._launches, rows = np.unique(integers(carried["launch"]), return_index=True)
        times_ns = integers(carried["time_ns"])[rows]
        if times_ns.max(initial=0) > _LATEST_DAYS * 86_400 * 10**9:
            raise InputError(f"Chips' work can be exported for up to {_LATEST_DAYS} days.")
        self._shifts_ps = 1000 * times_ns - [launches[n]["start_ps"] for n in self._launches]

    def moved(self, rows: Any) -> Any:
        """A swap goes just before the next step. Loading the weights came before any request."""
        if not len(self._launches) or "launch" not in rows.schema.names:
            return rows
        rows = rows.filter(integers(rows["launch"]) >= self._launches[0])
        places = np.searchsorted(self._launches[:-1], integers(rows["launch"]))
        for name in _TIMES:
            if (column := rows.schema.get_field_index(name)) >= 0:
                times_ps = pc.max_element_wise(
                    pc.add(rows[name], self._shifts_ps[places]), 0, skip_nulls=False
                )
                rows = rows.set_column(column, rows.schema.field(name), times_ps)
        return rows
