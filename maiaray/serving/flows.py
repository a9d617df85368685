"""KV transfers as flows that share the fabric's links fairly."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from maiaray.serving.calendar import Calendar


class Passage(NamedTuple):
    """What one transfer takes."""

    alone_ns: float
    energy_j: float
    size_bytes: int
    ns_per_byte: Mapping[Hashable, float]
    """Of each link's time, for each byte of the whole transfer."""


@dataclass(eq=False)
class Flow:
    passage: Passage
    on_landing: Callable[[], None]
    left_bytes: float
    bytes_per_ns: float = 0


class Flows:
    def __init__(self, calendar: Calendar) -> None:
        self._calendar = calendar
        self._flows: list[Flow] = []
        self._since_ns = self._edition = 0

    def start(self, passage: Passage, on_landing: Callable[[], None]) -> Flow:
        self._advance()
        self._flows.append(flow := Flow(passage, on_landing, passage.size_bytes))
        self._share()
        return flow

    def reroute(self, flow: Flow, passage: Passage | None) -> None:
        """None ends it."""
        self._advance()
        if passage is None:
            self._flows.remove(flow)
        else:
            flow.passage = passage
        self._share()

    def _advance(self) -> None:
        passed_ns, self._since_ns = self._calendar.now_ns - self._since_ns, self._calendar.now_ns
        for flow in self._flows:
            flow.left_bytes -= flow.bytes_per_ns * passed_ns

    def _share(self) -> None:
        """All speed up together. Each stops at its speed alone, or when a link of its is full."""
        rising = {flow: flow.passage.size_bytes / flow.passage.alone_ns for flow in self._flows}
        taken: dict[Hashable, float] = defaultdict(float)
        while rising:
            wanted: dict[Hashable, float] = defaultdict(float)
            for flow in rising:
                for link, each in flow.passage.ns_per_byte.items():
                    wanted[link] += each
            limits = {link: (1 - taken[link]) / each for link, each in wanted.items()}
            level = min([*limits.values(), *rising.values()])
            full = {link for link, limit in limits.items() if limit == level}
            for flow, most in list(rising.items()):
                if most == level or not full.isdisjoint(flow.passage.ns_per_byte):
                    flow.bytes_per_ns = level
                    del rising[flow]
                    for link, each in flow.passage.ns_per_byte.items():
                        taken[link] += each * level
        self._edition += 1
        if self._flows:
            first = min(self._flows, key=lambda flow: flow.left_bytes / flow.bytes_per_ns)
            wait_ns = max(math.floor(first.left_bytes / first.bytes_per_ns + 0.5), 0)
            self._calendar.at(self._since_ns + wait_ns, partial(self._land, first, self._edition))

    def _land(self, flow: Flow, edition: int) -> None:
        if edition == self._edition:
            self.reroute(flow, None)
            flow.on_landing()
