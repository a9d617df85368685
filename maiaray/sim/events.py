"""The event queue, and the only place that says in which order things happen.

Events go by (time, phase, source, that source's own counter). None of the four depends on which
chips share a queue, so neither does the order that any one chip sees.
"""

from array import array

NEVER_PS = 1 << 62
_NEVER_PS = NEVER_PS  # the same as a C integer

CHIP_PHASE = 0
ARRIVAL_PHASE = 1
TRANSMIT_PHASE = 2
"""Last, so that a send sees everything else that happens at its instant."""

_SOURCE_LIMIT = 1 << 17
_COUNTER_LIMIT = 1 << 44


def event_order(phase: int, source: int, counter: int) -> int:
    """The rank of an event among those of its instant. A counter may simply be added to it."""
    return (phase * _SOURCE_LIMIT + source) * _COUNTER_LIMIT + counter


class Handler:
    def fire(self, argument: int) -> None:
        raise TypeError(f"{type(self).__name__} handles no events")


class EventQueue:
    """A binary heap of (time, order, handler, argument) in one flat array."""

    def __init__(self) -> None:
        self.now_ps = 0
        self.horizon_ps = _NEVER_PS
        self._handlers: list[Handler] = []
        self._heap = array("q", bytes(8 * 4 * 64))
        self._size = 0

    def register(self, handler: Handler) -> int:
        self._handlers.append(handler)
        return len(self._handlers) - 1

    def restart(self, now_ps: int) -> None:
        self._size = 0
        self.now_ps = now_ps
        self.horizon_ps = _NEVER_PS

    def next_ps(self) -> int:
        return self._heap[0] if self._size else _NEVER_PS

    def stop_before(self, time_ps: int) -> None:
        self.horizon_ps = min(self.horizon_ps, time_ps)

    def schedule(self, time_ps: int, order: int, handler: int, argument: int) -> None:
        if time_ps < self.now_ps:
            raise AssertionError(f"an event for {time_ps} ps came at {self.now_ps} ps")
        if 4 * self._size == len(self._heap):
            self._heap = array("q", bytes(memoryview(self._heap)) * 2)
        self._size += 1
        self._settle(self._size - 1, time_ps, order, handler, argument)

    def run(self, most_events: int) -> bool:
        """Fire events before the horizon. False if `most_events` ended the run early."""
        for _ in range(most_events):
            if self._size == 0 or self._heap[0] >= self.horizon_ps:
                return True
            self.now_ps = self._heap[0]
            handler = self._handlers[self._heap[2]]
            argument = self._heap[3]
            self._remove_first()
            handler.fire(argument)
        return False

    def _remove_first(self) -> None:
        self._size -= 1
        last = 4 * self._size
        hole = 0
        child = 4
        while child < last:
            if child + 4 < last and self._precedes(
                self._heap[child + 4], self._heap[child + 5], child
            ):
                child += 4
            self._move(child, hole)
            hole = child
            child = 2 * hole + 4
        self._settle(
            hole >> 2,
            self._heap[last],
            self._heap[last + 1],
            self._heap[last + 2],
            self._heap[last + 3],
        )

    def _settle(self, hole: int, time_ps: int, order: int, handler: int, argument: int) -> None:
        while hole > 0:
            parent = (hole - 1) >> 1
            if not self._precedes(time_ps, order, 4 * parent):
                break
            self._move(4 * parent, 4 * hole)
            hole = parent
        at = 4 * hole
        self._heap[at] = time_ps
        self._heap[at + 1] = order
        self._heap[at + 2] = handler
        self._heap[at + 3] = argument

    def _precedes(self, time_ps: int, order: int, at: int) -> bool:
        return time_ps < self._heap[at] or (
            time_ps == self._heap[at] and order < self._heap[at + 1]
        )

    def _move(self, source: int, target: int) -> None:
        for word in range(4):
            self._heap[target + word] = self._heap[source + word]
