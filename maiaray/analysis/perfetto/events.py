"""Writes events so that Perfetto keeps every one.

It counts in nanoseconds, and drops a slice that overlaps another on its track without nesting. So
times are rounded here, a slice lasts at least 1 ns, and a track has as many lanes as it needs.
"""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from heapq import heappop, heappush
from typing import Any, NamedTuple, TextIO

import numpy as np
import pyarrow as pa

from maiaray.analysis.columns import Integers
from maiaray.analysis.perfetto.scope import Scope

_ROWS_AT_ONCE = 1 << 14


class Anchor(NamedTuple):
    """Where a slice begins. No other of its lane covers that, so an arrow there binds to it."""

    pid: int
    tid: int
    time_ns: int


class Events:
    def __init__(self, file: TextIO, scope: Scope, about: Mapping[str, object]) -> None:
        self._file, self._scope = file, scope
        self._pids: dict[str, int] = {}
        # Processes and threads share their numbers, and 0 is the kernel's idle task.
        self._last_id = 0
        self.count = self.slices = self.arrows = 0
        self._file.write(f'{{"displayTimeUnit":"ns","otherData":{json.dumps(about)},')
        self._file.write('"traceEvents":[')

    def end(self) -> None:
        self._file.write("\n]}\n")

    def add_slices(
        self,
        process: str,
        tracks: Sequence[str],
        names: Sequence[str],
        starts_ns: Integers,
        ends_ns: Integers,
        details: pa.Table,
    ) -> list[Anchor]:
        """A track's slices must all come in one call."""
        if not len(names):
            return []
        pid, ends_ns = self._pid(process), np.maximum(ends_ns, starts_ns + 1)
        lanes = list(zip(tracks, _lanes(tracks, starts_ns, ends_ns), strict=True))
        tids = {
            (track, lane): self._name("thread", track + f" ({lane + 1})" * bool(lane), pid)
            for track, lane in sorted(set(lanes), key=lambda each: (_natural(each[0]), each[1]))
        }
        anchors = [Anchor(pid, tids[a], b) for a, b in zip(lanes, starts_ns.tolist(), strict=True)]
        lengths_ns = (ends_ns - starts_ns).tolist()
        for at, name, length_ns, args in zip(
            anchors, names, lengths_ns, _rows(details), strict=True
        ):
            self._add(
                f'"ph":"X",{_place(at)},"dur":{_microseconds(length_ns)},'
                f'"name":{_compact(name)},"args":{_compact(args)}'
            )
        self.slices += len(anchors)
        return anchors

    def add_arrow(self, name: str, source: Anchor, target: Anchor) -> None:
        self.arrows += 1
        common = f'"cat":"{name}","name":"{name}","id":{self.arrows}'
        self._add(f'"ph":"s",{_place(source)},{common}')
        self._add(f'"ph":"f","bp":"e",{_place(target)},{common}')

    def add_counter(self, process: str, name: str, times_ns: Integers, values: Integers) -> None:
        """Of values at one time the last holds, and only changes are written."""
        order, last = np.argsort(times_ns, kind="stable"), None
        # Outside the window, a sum would lack the rows that were left out.
        if self._scope.end_ps is not None:
            order = order[times_ns[order] <= self._scope.end_ps // 1000]
        times_ns = np.maximum(times_ns, self._scope.start_ps // 1000)
        for time_ns, value in dict(
            zip(times_ns[order].tolist(), values[order].tolist(), strict=True)
        ).items():
            if value != last:
                self._add(
                    f'"ph":"C","pid":{self._pid(process)},"ts":{_microseconds(time_ns)},'
                    f'"name":{_compact(name)},"args":{{"value":{value}}}'
                )
            last = value

    def _pid(self, process: str) -> int:
        if process not in self._pids:
            self._pids[process] = self._name("process", process)
        return self._pids[process]

    def _name(self, kind: str, name: str, pid: int | None = None) -> int:
        own = self._last_id = self._last_id + 1
        place = f'"ph":"M","pid":{pid or own},"tid":{own}'
        self._add(f'{place},"name":"{kind}_name","args":{_compact({"name": name})}')
        return own

    def _add(self, fields: str) -> None:
        self._file.write(f"{',' * bool(self.count)}\n{{{fields}}}")
        self.count += 1
        self._scope.require_within_limit(self.count)


def nanoseconds(times_ps: Any) -> Integers:
    """Starts and ends are rounded alike, so slices that touched still touch."""
    return (np.asarray(times_ps, np.int64) + 500) // 1000


def _lanes(tracks: Sequence[str], starts_ns: Integers, ends_ns: Integers) -> list[int]:
    """For each slice, its track's lowest lane that is free."""
    lanes, starts, ends = [0] * len(tracks), starts_ns.tolist(), ends_ns.tolist()
    states: dict[str, tuple[list[tuple[int, int]], list[int]]] = {n: ([], []) for n in set(tracks)}
    for row in np.lexsort((-ends_ns, starts_ns)).tolist():
        busy, free = states[tracks[row]]
        while busy and busy[0][0] <= starts[row]:
            heappush(free, heappop(busy)[1])
        lanes[row] = heappop(free) if free else len(busy)
        heappush(busy, (ends[row], lanes[row]))
    return lanes


def _rows(table: pa.Table) -> Iterator[dict[str, object]]:
    for batch in table.to_batches(_ROWS_AT_ONCE):
        for row in batch.to_pylist():
            yield {name: value for name, value in row.items() if value is not None}


def _natural(name: str) -> str:
    """Sorts tile 2 before tile 10."""
    return re.sub(r"\d+", lambda number: number[0].zfill(8), name)


def _place(at: Anchor) -> str:
    return f'"pid":{at.pid},"tid":{at.tid},"ts":{_microseconds(at.time_ns)}'


def _microseconds(time_ns: int) -> str:
    return f"{time_ns // 1000}.{time_ns % 1000:03}"


def _compact(value: object) -> str:
    """Perfetto 52 refuses an escaped surrogate, and a backslash before a closing quote."""
    return _encode(value).replace("\\\\", "\\u005c")


_encode = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
