"""The serving clock, and what is due."""

from collections.abc import Callable
from heapq import heappop, heappush

from maiaray.errors import InputError

_LATEST_NS = 4 * 10**18


class EventLoop:
    """Serving runs in one process, so what is due together goes in the order of booking."""

    def __init__(self) -> None:
        self.now_ns = 0
        self._due: list[tuple[int, int, Callable[[], object]]] = []
        self._booked = 0
        self._stopped = False

    def at(self, time_ns: int, action: Callable[[], object]) -> None:
        if time_ns > _LATEST_NS:
            raise InputError("The run would last over 126 years. Check the rate and the pauses.")
        self._booked += 1
        heappush(self._due, (time_ns, self._booked, action))

    def stop(self) -> None:
        self._stopped = True

    def run(self, until_ns: int, most_actions: int) -> None:
        """The clock ends there, unless the loop is stopped or reaches that many actions."""
        while self._due and not self._stopped and self._due[0][0] <= until_ns:
            if not most_actions:
                return
            most_actions -= 1
            self.now_ns, _, action = heappop(self._due)
            action()
        if not self._stopped:
            self.now_ns = max(self.now_ns, until_ns)

    def next_due_ns(self) -> int | None:
        return self._due[0][0] if self._due and not self._stopped else None
