"""A run's messages: when each could have gone, and what it would have taken alone."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from maiaray.analysis.columns import integers
from maiaray.analysis.trace_reader import TraceReader
from maiaray.emulator.fabric.faults import Fault, parse_faults
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.serving.costs.cost_key import is_felt
from maiaray.serving.costs.links import Links
from maiaray.serving.engine.engine import LATEST_FAULT_PS
from maiaray.systems.wiring import Wiring


class Segment(NamedTuple):
    """A stretch of time that a message held the run up."""

    start_ps: int
    end_ps: int
    cause: str
    message: int


class MessageTimes:
    def __init__(self, trace: TraceReader) -> None:
        self.table: pa.Table = trace.table("messages").combine_chunks()
        own = {n: integers(self.table[n]) for n in self.table.column_names if n != "operation"}
        self.launch, self.source, self.target = own["launch"], own["chip"], own["target"]
        self.start_ps, self.addressed_ps = own["start_ps"], own["addressed_ps"]
        self.delivered_ps, self.end_ps = own["delivered_ps"], own["end_ps"]
        self.ready_ps = np.maximum(self.start_ps, self.addressed_ps)
        self._sizes, self._resent = own["size_bytes"], own["retransmits"] > 0
        pairs, self._pair = np.unique(self.source << 32 | self.target, return_inverse=True)
        # The quickest acknowledgement shows the path's latency, whatever delays it.
        self._least_ps = np.full(len(pairs), NEVER_PS)
        np.minimum.at(self._least_ps, self._pair, self.end_ps - self.delivered_ps)
        order = np.lexsort((self.delivered_ps, self._pair))
        self._ahead = np.full(len(order), -1)
        self._ahead[order[1:]] = np.where(np.diff(self._pair[order]) == 0, order[:-1], -1)
        self._system = system = trace.system
        self._wiring, self.faults = Wiring(system), faults_of(trace)
        lasting = [each for each in self.faults if not each.start_ps and each.end_ps == NEVER_PS]
        self._links, self._ps_per_byte = Links(system, lasting), dict[int, float]()

    def back_from(self, message: int, now_ps: int) -> tuple[list[Segment], int]:
        """Segments back to when a message was ready: this one, or one that it queued behind."""
        segments = []
        if now_ps > (delivered_ps := int(self.delivered_ps[message])):
            segments += self.control_segments(message, delivered_ps, now_ps)
            now_ps = delivered_ps
        while True:
            ahead, ready_ps = int(self._ahead[message]), min(int(self.ready_ps[message]), now_ps)
            latency_ps = self.least_latency_ps(message)
            queued = ahead >= 0 and ready_ps + latency_ps < self.delivered_ps[ahead] <= now_ps
            from_ps = int(self.delivered_ps[ahead]) if queued else ready_ps
            alone_ps = self._streaming_ps(message) + (0 if queued else self._latency_ps(message))
            segments += self._split(message, from_ps, now_ps, alone_ps)
            if not queued:
                return segments, message
            message, now_ps = ahead, from_ps

    def control_segments(self, message: int, start_ps: int, end_ps: int) -> list[Segment]:
        """The segments of a message's control packet: its address, or its last acknowledgement."""
        return self._split(message, start_ps, end_ps, self._latency_ps(message))

    def least_latency_ps(self, message: int) -> int:
        return int(self._least_ps[self._pair[message]])

    def delay_ps(self, message: int) -> int:
        """The delay that faults may have added to a message."""
        return sum(
            each.delay_ps
            for each in self.faults
            if each.delay_ps
            and lies_between(each, *self._ends(message), self._wiring)
            and each.start_ps < self.end_ps[message]
            and self.start_ps[message] < each.end_ps
        )

    def link_name(self, message: int) -> str:
        """By the two chips, since a message may take direct links, switches or both."""
        return "{}:{}".format(*sorted(self._ends(message)))

    def _ends(self, message: int) -> tuple[int, int]:
        return int(self.source[message]), int(self.target[message])

    def _latency_ps(self, message: int) -> int:
        system = self._system
        packet_bytes = min(self._sizes[message], system.fabric.payload_bytes)
        # Each switch stores a packet before it passes it on. Memory is read and then written.
        stored_ps = 4 * packet_bytes * 10**12 // self._wiring.switched_link_bytes_per_s
        latency_ps = self.least_latency_ps(message)
        return int(latency_ps + system.nic.startup_ps + 2 * system.hbm.latency_ps + stored_ps)

    def _streaming_ps(self, message: int) -> int:
        pair, ends = self._pair[message], self._ends(message)
        if pair not in self._ps_per_byte:
            loads = self._links.ns_per_byte({ends: 1}) if ends[0] != ends[1] else {}
            self._ps_per_byte[pair] = 1000 * max(loads.values(), default=0)
        return int(self._sizes[message] * self._ps_per_byte[pair])

    def _split(self, message: int, start_ps: int, end_ps: int, alone_ps: int) -> list[Segment]:
        """Two segments, the later first. Time beyond `alone_ps` was congestion or a loss."""
        middle_ps, late = min(start_ps + alone_ps, end_ps), "congestion"
        timed_out = end_ps - middle_ps >= self._system.fabric.timeout_ps // 2
        if self.delay_ps(message):
            late = "link"
        elif self._resent[message] or (timed_out and any(each.loss for each in self.faults)):
            late = "retransmission"
        return [
            Segment(middle_ps, end_ps, late, message),
            Segment(start_ps, middle_ps, "link", message),
        ]


def faults_of(trace: TraceReader) -> tuple[Fault, ...]:
    return parse_faults(trace.settings.get("faults") or (), Wiring(trace.system), LATEST_FAULT_PS)


def lies_between(fault: Fault, a: int, b: int, wiring: Wiring) -> bool:
    """Whether messages between two chips may meet it."""
    return fault.on_links and is_felt(replace(fault, chip=None), {a, b}, wiring)
