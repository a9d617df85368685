# cython: boundscheck=False, overflowcheck=False
# Every index is below the count, for which `at` makes room.
"""The serving clock, and what is due."""

from array import array
from collections.abc import Callable
from typing import Any

from maiaray.errors import InputError

_LATEST_NS = 4 * 10**18


class EventLoop:
    """Serving runs in one process, so what is due together goes in the order of booking."""

    def __init__(self) -> None:
        self.now_ns = 0
        self._actions: list[Any] = []
        self._heap = array("q")
        """A time, an order and a place among the actions. Places after the count are free."""
        self._count = self._booked = 0
        self._stopped = False

    def at(self, time_ns: int, action: Callable[[], object]) -> None:
        if time_ns > _LATEST_NS:
            raise InputError("The run would last over 126 years. Check the rate and the pauses.")
        if self._count == len(self._actions):
            self._grow()
        hole, place = self._count, self._heap[3 * self._count + 2]
        self._count, self._booked = self._count + 1, self._booked + 1
        self._actions[place] = action
        while hole and self._heap[3 * ((hole - 1) >> 1)] > time_ns:
            self._move((hole - 1) >> 1, hole)
            hole = (hole - 1) >> 1
        self._heap[3 * hole], self._heap[3 * hole + 1] = time_ns, self._booked
        self._heap[3 * hole + 2] = place

    def stop(self) -> None:
        self._stopped = True

    def run(self, until_ns: int, most_actions: int) -> None:
        """The clock ends there, unless the loop is stopped or reaches that many actions."""
        while self._count and not self._stopped and self._heap[0] <= until_ns:
            if not most_actions:
                return
            most_actions -= 1
            self.now_ns = self._heap[0]
            self._pop()()
        if not self._stopped:
            self.now_ns = max(self.now_ns, until_ns)

    def next_due_ns(self) -> int | None:
        return self._heap[0] if self._count and not self._stopped else None

    def _pop(self) -> Any:
        self._count -= 1
        place, last, hole, child = self._heap[2], self._count, 0, 1
        while child < last:
            child += (child + 1 < last) & self._is_before(child + 1, child)
            if self._is_before(last, child):
                break
            self._move(child, hole)
            hole, child = child, 2 * child + 1
        self._move(last, hole)
        self._heap[3 * last + 2] = place
        action, self._actions[place] = self._actions[place], None
        return action

    def _is_before(self, one: int, other: int) -> bool:
        if self._heap[3 * one] == self._heap[3 * other]:
            return self._heap[3 * one + 1] < self._heap[3 * other + 1]
        return self._heap[3 * one] < self._heap[3 * other]

    def _move(self, source: int, target: int) -> None:
        for field in range(3):
            self._heap[3 * target + field] = self._heap[3 * source + field]

    def _grow(self) -> None:
        heap = array("q", bytes(self._heap))
        for place in range(self._count, 2 * self._count + 1):
            heap.extend((0, 0, place))
            self._actions.append(None)
        self._heap = heap
