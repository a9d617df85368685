"""Who waited for whom: a run's instructions as arrays, with references turned into rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from maiaray.analysis.columns import Integers, integers
from maiaray.analysis.trace_reader import TraceReader
from maiaray.emulator.isa.program import PLACE_BITS

ENGINES = (
    *("control processor", "tensor unit", "vector processor"),
    *("tile DMA", "cluster DMA", "device DMA", "send", "receive"),
)
CONTROL, TENSOR, VECTOR, TILE_DMA, CLUSTER_DMA, DEVICE_DMA, SEND, RECEIVE = range(len(ENGINES))
BY_QUEUE, BY_SIGNAL, BY_ISSUE = range(3)
"""What an instruction's start followed."""

_PLACES = (1 << PLACE_BITS) - 1
_COLUMNS = (
    *("launch", "chip", "instruction", "level", "queue", "issued_ps", "start_ps", "end_ps"),
    *("cycles", "size_bytes", "released_by", "previous", "resumed_by", "peer"),
)


class Waits:
    """In the order of the table's rows. A reference is -1 for none, or for one that never ended."""

    def __init__(self, trace: TraceReader) -> None:
        self._ranks = np.zeros(max(trace.description["chips"]) + 1, np.int64)
        self._ranks[trace.description["chips"]] = np.arange(len(trace.description["chips"]))
        self._chips = len(trace.description["chips"])
        count = self._index(trace)
        self.start_ps, self.end_ps = np.empty((2, count), np.int64)
        self.launch, self.chip, self.before, self.previous = np.empty((4, count), np.int32)
        self.engine, self.followed = np.empty((2, count), np.int8)
        self.works = np.empty(count, bool)
        posted = [self._take(rows, batch) for rows, batch in numbered(trace, _COLUMNS)]
        self.posted: pa.Table = pa.concat_tables(posted)
        """The sends and receives: `row`, `launch`, `chip`, `instruction`, `queue` and `peer`."""
        del self._row_at

    def _index(self, trace: TraceReader) -> int:
        """A unit numbers its instructions consecutively, so no search is needed to find one."""
        names, highest = _COLUMNS[:3], []
        for _, batch in numbered(trace, names):
            launch, chip, ids = (integers(batch[name]) for name in names)
            found = pa.table({"unit": self._unit(launch, chip, ids), "turn": ids >> PLACE_BITS})
            highest.append(found.group_by("unit").aggregate([("turn", "max")]))
        units = pa.concat_tables(highest).group_by("unit").aggregate([("turn_max", "max")])
        units = units.sort_by("unit")
        self._units, self._counts = integers(units["unit"]), integers(units["turn_max_max"])
        self._firsts = np.cumsum(self._counts) - self._counts - 1
        self._row_at = np.full(self._counts.sum(), -1, np.int32)
        for rows, batch in numbered(trace, names):
            launch, chip, ids = (integers(batch[name]) for name in names)
            units = np.searchsorted(self._units, self._unit(launch, chip, ids))
            self._row_at[self._firsts[units] + (ids >> PLACE_BITS)] = np.arange(
                rows.start, rows.stop
            )
        return int(rows.stop)

    def _unit(self, launch: Integers, chip: Integers, ids: Integers) -> Integers:
        return ((launch * self._chips + self._ranks[chip]) << PLACE_BITS) | (ids & _PLACES)

    def _rows(self, launch: Integers, chip: Integers, ids: Integers) -> NDArray[np.int32]:
        wanted, turns = self._unit(launch, chip, ids), ids >> PLACE_BITS
        units = np.searchsorted(self._units, wanted).clip(max=len(self._units) - 1)
        known = (ids >= 0) & (self._units[units] == wanted) & (turns <= self._counts[units])
        return np.where(known, self._row_at[(self._firsts[units] + turns) * known], -1)

    def _take(self, rows: slice, batch: pa.RecordBatch) -> pa.Table:
        own = {name: integers(batch[name]) for name in _COLUMNS if name not in ("level", "queue")}
        launch, chip, released = own["launch"], own["chip"], own["released_by"] >= 0
        issued = ~released & (own["start_ps"] == own["issued_ps"])
        before = np.select(
            [released, issued], [own["released_by"], own["resumed_by"]], own["previous"]
        )
        self.followed[rows] = np.select([released, issued], [BY_SIGNAL, BY_ISSUE], BY_QUEUE)
        self.before[rows] = self._rows(launch, chip, before)
        self.previous[rows] = self._rows(launch, chip, own["previous"])
        self.start_ps[rows], self.end_ps[rows] = own["start_ps"], own["end_ps"]
        self.launch[rows], self.chip[rows] = launch, chip
        self.engine[rows] = engines_of(batch)
        posted = own["peer"] >= 0
        self.works[rows] = posted | (own["cycles"] + own["size_bytes"] > 0)
        table = pa.table(batch.select(["launch", "chip", "instruction", "queue", "peer"]))
        return table.filter(posted).append_column("row", [rows.start + np.flatnonzero(posted)])


def engines_of(batch: pa.RecordBatch) -> Integers:
    queues = pc.dictionary_encode(batch["queue"])
    kinds = ("control", "tensor", "vector", "DMA", "", "", "send", "receive")
    by_name = [kinds.index(name.split()[0]) for name in queues.dictionary.to_pylist()]
    engines: Integers = np.array(by_name)[integers(queues.indices)]
    levels = integers(pc.index_in(batch["level"], pa.array(["tile", "cluster", "device"])))
    engines += levels * (engines == TILE_DMA)
    return engines


def numbered(trace: TraceReader, columns: Any) -> Iterator[tuple[slice, pa.RecordBatch]]:
    """The instructions' batches, each with its rows in the whole."""
    first = 0
    for batch in trace.batches("instructions", columns):
        yield slice(first, first + batch.num_rows), batch
        first += batch.num_rows


def take_rows(trace: TraceReader, rows: Integers, columns: Any) -> pa.Table:
    """Those rows of the instructions table, in that order."""
    wanted, places = np.unique(rows, return_inverse=True)
    batches = [
        batch.take(wanted[slice(*np.searchsorted(wanted, (own.start, own.stop)))] - own.start)
        for own, batch in numbered(trace, columns)
    ]
    return pa.Table.from_batches(batches).combine_chunks().take(places)
