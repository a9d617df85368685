"""One pass over the instructions, which leaves each engine's work in bins of time."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.analysis.columns import coded, integers
from maiaray.analysis.trace_reader import TraceReader

Lane = tuple[int, str, int, str]
"""An engine: its chip, level, unit and queue."""

_COLUMNS = (
    *("chip", "launch", "instruction", "level", "unit", "queue", "opcode"),
    *("start_ps", "end_ps"),
)


def identities(table: pa.Table) -> np.ndarray:
    """A 64-bit hash of the three columns that identify an instruction."""
    owners = integers(table["launch"]) << 20 ^ integers(table["chip"])
    return np.asarray(integers(table["instruction"]) + owners * 0x1E3779B97F4A7C15)


def find(ordered: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Which keys are there, and where those are."""
    if not len(ordered):
        return np.zeros(len(keys), bool), np.zeros(0, np.int64)
    places = np.minimum(np.searchsorted(ordered, keys), len(ordered) - 1)
    found = ordered[places] == keys
    return found, places[found]


class Activity:
    """`on_path` has the identity of the critical path's instruction in each bin."""

    def __init__(
        self, trace: TraceReader, chips: Sequence[int], total_ps: int, on_path: np.ndarray
    ) -> None:
        self.chip, self.bins, self.total_ps = chips[0], len(on_path), total_ps
        self.lanes: dict[Lane, int] = {}
        self._changes: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(on_path) + 2))
        self._wanted, path_places = np.unique(on_path, return_inverse=True)
        self._wanted_lanes = np.full(len(self._wanted), -1)
        self._spans: list[tuple[np.ndarray, ...]] = []
        for table in trace.pieces("instructions", _COLUMNS):
            chosen = pc.is_in(table["chip"], pa.array(chips, pa.int32()))
            table = table.filter(pc.and_(chosen, pc.not_equal(table["opcode"], "sync")))  # noqa: PLW2901
            if table.num_rows:
                self._add(table)
        self.path_lanes = self._wanted_lanes[path_places]

    def busy_percent(self) -> np.ndarray:
        """By lane and bin. Any work at all counts for 1, so that it stays in sight."""
        shares = np.zeros((len(self.lanes), self.bins), np.uint8)
        for lane, changes in self._changes.items():
            shares[lane] = np.ceil(np.clip(changes.cumsum()[: self.bins], 0, 1) * 100 - 1e-6)
        return shares

    def spans(self) -> tuple[np.ndarray, ...]:
        """The identity, first bin and last bin of the first chip's instructions, by identity."""
        if not self._spans:
            return (np.zeros(0, np.int64),) * 3
        columns = [np.concatenate(each) for each in zip(*self._spans, strict=True)]
        order = columns[0].argsort()
        return tuple(each[order] for each in columns)

    def _add(self, table: pa.Table) -> None:
        chips, keys = integers(table["chip"]), identities(table)
        (levels, level_names), (queues, queue_names) = coded(table["level"]), coded(table["queue"])
        units = integers(table["unit"])
        engines = pa.table({"key": chips << 40 | units << 20 | queues << 2 | levels})
        own, distinct = coded(engines["key"])
        examples = np.zeros(len(distinct), np.int64)
        examples[own] = np.arange(len(own))
        described = (
            (int(chips[i]), level_names[levels[i]], int(units[i]), queue_names[queues[i]])
            for i in examples
        )
        lanes = np.array([self.lanes.setdefault(each, len(self.lanes)) for each in described])
        start, end = (
            np.clip(integers(table[name]) * (self.bins / self.total_ps), 0, self.bins)
            for name in ("start_ps", "end_ps")
        )
        # A start raises its own bin by the part that is left of it, and all later bins by 1.
        changes = np.zeros((len(lanes), self.bins + 2))
        for times, sign in ((start, 1), (end, -1)):
            whole = times.astype(np.int64)
            cells, part = own * (self.bins + 2) + whole, times - whole
            np.add.at(changes.ravel(), cells, sign * (1 - part))
            np.add.at(changes.ravel(), cells + 1, sign * part)
        for lane, change in zip(lanes, changes, strict=True):
            self._changes[lane] += change
        found, places = find(self._wanted, keys)
        self._wanted_lanes[places] = lanes[own[found]]
        first = chips == self.chip
        self._spans.append((keys[first], *(each[first].astype(np.int16) for each in (start, end))))
