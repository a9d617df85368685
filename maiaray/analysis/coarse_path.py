"""The critical path of a run that recorded only operations and messages.

On a chip, each operation has the time since the one before it ended. Where a message ended within
that, the path follows the message to the chip that it waited for.
"""

from bisect import bisect_left, bisect_right
from typing import Any

import numpy as np
import pyarrow as pa

from maiaray.analysis.columns import integers
from maiaray.analysis.critical_path import LAUNCH, SCHEMA, CriticalPath, launch_spans
from maiaray.analysis.message_times import MessageTimes
from maiaray.analysis.trace_reader import TraceReader
from maiaray.systems import System
from maiaray.systems.units import PS_PER_S

Row = dict[str, Any]

_MOSTLY = 0.7


def coarse_path(trace: TraceReader) -> CriticalPath:
    walk = _CoarseWalk(trace)
    for launch, span in reversed(list(enumerate(launch_spans(trace, 0)))):
        walk.back_from(launch, *span)
    return CriticalPath(pa.Table.from_pylist(walk.segments[::-1], SCHEMA), False)


class _CoarseWalk:
    def __init__(self, trace: TraceReader) -> None:
        self._trace, self._transfers = trace, MessageTimes(trace)
        self.segments: list[Row] = []
        self._last: Row | None = None
        self._early_ps = 0
        keys = ("launch", "chip", "end_ps", "operation", "occurrence")
        self._table = trace.table("operations").sort_by([(key, "ascending") for key in keys])
        self._launches, chips, self._ends_ps = (integers(self._table[key]) for key in keys[:3])
        self._owners, self._chips = self._launches << 32 | chips, chips
        self._operations: dict[int, list[Row]] = {}
        transfers = self._transfers
        # A chip waits for what it receives to land, and for what it sends to be acknowledged.
        self._heard_by = np.concatenate([transfers.target, transfers.source])
        self._heard_ps = np.concatenate([transfers.delivered_ps, transfers.end_ps])
        others = np.concatenate([transfers.source, transfers.target])
        self._heard = np.lexsort((others, self._heard_ps, self._heard_by))
        self._heard_by, self._heard_ps = self._heard_by[self._heard], self._heard_ps[self._heard]

    def back_from(self, launch: int, first_ps: int, now_ps: int) -> None:
        running_ps = min(first_ps + self._trace.system.control.launch_ps, now_ps)
        rows = slice(*np.searchsorted(self._launches, (launch, launch + 1)))
        chip = (
            int(self._chips[rows][self._ends_ps[rows].argmax()]) if rows.start < rows.stop else -1
        )
        while now_ps > running_ps and (own := self._of(launch, chip)):
            at = min(bisect_left(own, now_ps, key=lambda each: each["end_ps"]), len(own) - 1)
            # At a send's start, the chip is at work on whichever operation ends next.
            since_ps = own[at - 1]["end_ps"] if at else running_ps
            where = {"chip": chip, "launch": launch, "operation": own[at]["operation"]}
            message, heard_ps = self._last_heard(chip, since_ps, now_ps, own[at])
            self._add_work(own[at], heard_ps if message >= 0 else since_ps, now_ps, where)
            now_ps = since_ps
            if message >= 0:
                chip, now_ps = self._cross(message, heard_ps, running_ps, where)
        self._add(first_ps, now_ps, "control", {"launch": launch, "operation": LAUNCH})

    def _of(self, launch: int, chip: int) -> list[Row]:
        owner = launch << 32 | chip
        if owner not in self._operations:
            first, end = np.searchsorted(self._owners, (owner, owner + 1))
            self._operations[owner] = self._table.slice(first, end - first).to_pylist()
        return self._operations[owner]

    def _last_heard(self, chip: int, since_ps: int, now_ps: int, operation: Row) -> tuple[int, int]:
        """An operation that multiplies is taken to go on beside any message."""
        first, end = np.searchsorted(self._heard_by, (chip, chip + 1))
        at = bisect_right(self._heard_ps, now_ps, first, end) - 1
        if at < first or self._heard_ps[at] <= since_ps:
            return -1, 0
        message = int(self._heard[at]) % len(self._transfers.table)
        if operation["tensor_cycles"] and self._heard_ps[at] < operation["end_ps"]:
            return -1, 0
        return message, int(self._heard_ps[at])

    def _cross(self, message: int, now_ps: int, least_ps: int, where: Row) -> tuple[int, int]:
        transfers = self._transfers
        segments, message = transfers.back_from(message, now_ps)
        chip, now_ps = int(transfers.source[message]), segments[-1].start_ps
        if transfers.addressed_ps[message] > transfers.start_ps[message]:
            chip = int(transfers.target[message])
            latency_ps = max(transfers.least_latency_ps(message), transfers.delay_ps(message))
            segments += transfers.control_segments(
                message, max(now_ps - latency_ps, least_ps), now_ps
            )
        for start_ps, end_ps, cause, sent in segments:
            sender = {"link": transfers.link_name(sent), "chip": int(transfers.source[sent])}
            self._add(start_ps, end_ps, cause, where | sender)
        return chip, segments[-1].start_ps

    def _add_work(self, operation: Row, start_ps: int, end_ps: int, where: Row) -> None:
        """The busiest part has the time that its counts need. The rest goes to moves on chip."""
        system = self._trace.system_of(where["chip"])
        needs = least_times_ps(operation, system)
        cause = max(needs, key=lambda each: needs[each])
        # Much of what a multiply reads is loaded before it starts.
        if needs["tensor unit"] >= _MOSTLY * (end_ps - start_ps):
            cause = "tensor unit"
        own = (f for f in self._transfers.faults if f.chip == where["chip"])
        active = (f for f in own if f.start_ps < end_ps and start_ps < f.end_ps)
        speed_ppm = min((f.pace_ppm for f in active), default=10**6)
        middle_ps = max(end_ps - int(needs[cause] * 10**6 / speed_ppm), start_ps)
        self._add(middle_ps, end_ps, cause, where)
        # What HBM could not have delivered in later operations' time, it did in this one's.
        loading_ps = max(middle_ps - self._early_ps, start_ps)
        self._add(loading_ps, middle_ps, "HBM", where)
        launched_ps = min(start_ps + system.software.kernel_launch_ps, loading_ps)
        self._add(launched_ps, loading_ps, "on-chip network", where)
        self._add(start_ps, launched_ps, "control", where)
        if operation is not self._last:
            self._early_ps += int(needs["HBM"] * 10**6 / speed_ppm)
        self._last, self._early_ps = operation, max(self._early_ps - (end_ps - start_ps), 0)

    def _add(self, start_ps: int, end_ps: int, cause: str, where: Row) -> None:
        if start_ps < end_ps:
            self.segments.append({"start_ps": start_ps, "end_ps": end_ps, "cause": cause, **where})


def least_times_ps(operation: Row, system: System) -> dict[str, float]:
    """The time that each resource would need if the work were spread evenly over the chip."""
    clock, hbm = system.clock, system.hbm
    cycles_per_s = system.chip.tiles * clock.compute_hz * clock.sustained_ppm // 10**6
    bytes_per_s = hbm.bandwidth_bytes_per_s * hbm.efficiency_ppm * system.clock.memory_ppm / 1e12
    moved_bytes = operation["hbm_read_bytes"] + operation["hbm_written_bytes"]
    trips = bool(operation["hbm_read_bytes"]) + bool(operation["hbm_written_bytes"])
    return {
        "tensor unit": operation["tensor_cycles"] * PS_PER_S / cycles_per_s,
        "vector processor": operation["vector_cycles"] * PS_PER_S / cycles_per_s,
        "HBM": moved_bytes * PS_PER_S / bytes_per_s + trips * hbm.latency_ps,
    }
