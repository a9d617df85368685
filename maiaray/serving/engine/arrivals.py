"""When each request comes: by the clock, when a place is free, or a pause after its parent."""

from collections.abc import Callable
from functools import partial

import numpy as np

from maiaray.serving.engine.event_loop import EventLoop
from maiaray.serving.workload.requests import Requests


class Arrivals:
    def __init__(
        self,
        requests: Requests,
        concurrency: int | None,
        calendar: EventLoop,
        on_arrival: Callable[[int], None],
    ) -> None:
        """With a `concurrency`, a request and all that descend from it take one place."""
        self._calendar, self._on_arrival, self._concurrency = calendar, on_arrival, concurrency
        self._times_ns, self._pauses_ns = requests.arrival_ns.data, requests.pause_ns.data
        parents, self._from_arrival = requests.parent, requests.pauses_from_arrival
        by_parent = np.argsort(parents, kind="stable")
        self._children = by_parent.data
        self._firsts = np.searchsorted(parents[by_parent], np.arange(len(parents) + 1)).data
        self._roots, self._next = by_parent[: self._firsts[0]].data, 0
        roots = requests.roots()
        self._root_of, self._unfinished = roots.data, np.bincount(roots).data

    def begin(self) -> None:
        for _ in range(min(self._concurrency or 0, len(self._roots))):
            self._take_place()
        if not self._concurrency:
            self._calendar.at(self._times_ns[self._roots[0]], self._arrive)

    def last_known_ns(self) -> int:
        """The last arrival that waits for no other request."""
        return 0 if self._concurrency or not len(self._roots) else self._times_ns[self._roots[-1]]

    def ended(self, number: int, arrival_ns: int) -> None:
        now_ns = self._calendar.now_ns
        for place in range(self._firsts[number], self._firsts[number + 1]):
            child = self._children[place]
            due_ns = max(
                (arrival_ns if self._from_arrival else now_ns) + self._pauses_ns[child], now_ns
            )
            self._calendar.at(due_ns, partial(self._on_arrival, child))
        if self._concurrency:
            self._unfinished[self._root_of[number]] -= 1
            if not self._unfinished[self._root_of[number]] and self._next < len(self._roots):
                self._take_place()

    def _take_place(self) -> None:
        self._calendar.at(self._calendar.now_ns, partial(self._on_arrival, self._roots[self._next]))
        self._next += 1

    def _arrive(self) -> None:
        while self._next < len(self._roots):
            number = self._roots[self._next]
            if self._times_ns[number] > self._calendar.now_ns:
                self._calendar.at(self._times_ns[number], self._arrive)
                return
            self._next += 1
            self._on_arrival(number)
