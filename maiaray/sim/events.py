# cython: boundscheck=False, overflowcheck=False
# The only sums here are heap positions below the array's length, and times are checked on entry.
"""The event queue, and the only place that says in which order things happen.

Events go by (time, phase, source, that source's own counter). None of the four depends on which
chips share a queue, so neither does the order that any one chip sees.
"""

from array import array

from maiaray.errors import ProgramError

NEVER_PS = 1 << 62
_NEVER_PS = NEVER_PS  # the same as a C integer

CHIP_PHASE = 0
ARRIVAL_PHASE = 1
TRANSMIT_PHASE = 2
"""Last, so that a send sees everything else that happens at its instant."""

_SOURCE_LIMIT = 1 << 17
_COUNTER_LIMIT = 1 << 44
_RING_WORDS = 1 << 9


def event_order(phase: int, source: int, counter: int) -> int:
    """The rank of an event among those of its instant. A counter may simply be added to it."""
    if not (0 <= source < _SOURCE_LIMIT and 0 <= counter < _COUNTER_LIMIT):
        raise OverflowError(f"source {source} or its counter {counter} is out of range")
    return (phase * _SOURCE_LIMIT + source) * _COUNTER_LIMIT + counter


class Handler:
    def fire(self, argument: int) -> None:
        raise TypeError(f"{type(self).__name__} handles no events")

    def preview(self, argument: int) -> None:
        """Ask the cache for whatever the event will need. Change nothing."""


class EventQueue:
    """A binary heap of (time, order, handler, argument) in one flat array.

    The root stays vacant while its event fires. Most events schedule another soon after, which
    then takes the root's place and sinks only a little way. Events that come already in order
    may skip the heap, and wait in a ring beside it.
    """

    def __init__(self) -> None:
        self._handlers: list[Handler] = []
        self._heap = array("q", bytes(8 * 4 * 16))
        self._ring = array("q", bytes(8 * _RING_WORDS))
        self.restart(0)

    def register(self, handler: Handler) -> int:
        self._handlers.append(handler)
        return len(self._handlers) - 1

    def restart(self, now_ps: int) -> None:
        self._end = 0
        self._vacant = False
        self._head = 0
        self._tail = 0
        self.now_ps = now_ps
        self.horizon_ps = _NEVER_PS

    def next_ps(self) -> int:
        self._fill_root()
        next_ps = self._heap[0] if self._end else _NEVER_PS
        return next_ps if self._head == self._tail else min(next_ps, self._ring[self._head])

    def stop_before(self, time_ps: int) -> None:
        self.horizon_ps = min(self.horizon_ps, time_ps)

    def schedule(self, time_ps: int, order: int, handler: int, argument: int) -> None:
        if time_ps >= _NEVER_PS:
            raise ProgramError(
                "The modelled time passes 53 days, which is all that the clock holds."
            )
        if time_ps < self.now_ps:
            raise OverflowError(f"an event for {time_ps} ps came at {self.now_ps} ps")
        if not 0 <= handler < len(self._handlers):
            raise IndexError(f"there is no handler {handler}")
        if self._vacant:
            self._vacant = False
            at = self._sink(time_ps, order)
        else:
            if self._end == len(self._heap):
                self._heap = array("q", bytes(memoryview(self._heap)) * 2)
            self._end += 4
            at = self._rise(time_ps, order)
        self._heap[at] = time_ps
        self._heap[at + 1] = order
        self._heap[at + 2] = handler
        self._heap[at + 3] = argument

    def schedule_soon(self, time_ps: int, order: int, handler: int, argument: int) -> None:
        """The same, but quicker for events that all lie equally far ahead."""
        at, mask = self._tail, _RING_WORDS - 1
        last, following = (at - 4) & mask, (at + 4) & mask
        in_order = at == self._head or (
            time_ps > self._ring[last]
            or (time_ps == self._ring[last] and order > self._ring[last + 1])
        )
        valid = self.now_ps <= time_ps < _NEVER_PS and 0 <= handler < len(self._handlers)
        if not (in_order and valid) or following == self._head:
            self.schedule(time_ps, order, handler, argument)
            return
        self._ring[at] = time_ps
        self._ring[at + 1] = order
        self._ring[at + 2] = handler
        self._ring[at + 3] = argument
        self._tail = following

    def run(self, most_events: int) -> bool:
        """Fire events before the horizon. False if `most_events` ended the run early."""
        for _ in range(most_events):
            if self.next_ps() >= self.horizon_ps:
                return True
            self._fire_next()
        return False

    def preview(self, end_ps: int) -> None:
        """Of the events before `end_ps`."""
        self._fill_root()
        for at in range(0, self._end, 4):
            if self._heap[at] < end_ps:
                self._handlers[self._heap[at + 2]].preview(self._heap[at + 3])

    def run_window(self, end_ps: int) -> int:
        """Fire events before `end_ps`, whatever the horizon, and count them."""
        fired = 0
        while self.next_ps() < end_ps:
            self._fire_next()
            fired += 1
        return fired

    def _fire_next(self) -> None:
        at = self._head
        if at != self._tail and (
            not self._end or self._precedes(self._ring[at], self._ring[at + 1], 0)
        ):
            self.now_ps = self._ring[at]
            self._head = (at + 4) & (_RING_WORDS - 1)
            if self._head == self._tail:
                self._head = self._tail = 0
            self._handlers[self._ring[at + 2]].fire(self._ring[at + 3])
        else:
            self.now_ps = self._heap[0]
            self._vacant = True
            self._handlers[self._heap[2]].fire(self._heap[3])

    def _fill_root(self) -> None:
        if self._vacant:
            self._vacant = False
            self._end -= 4
            self._move(self._end, self._sink(self._heap[self._end], self._heap[self._end + 1]))

    def _sink(self, time_ps: int, order: int) -> int:
        """Move the hole at the root down to where an event belongs."""
        hole = 0
        child = 4
        while child < self._end:
            if child + 4 < self._end:
                child += 4 * self._precedes(self._heap[child + 4], self._heap[child + 5], child)
            if self._precedes(time_ps, order, child):
                break
            self._move(child, hole)
            hole = child
            child = 2 * hole + 4
        return hole

    def _rise(self, time_ps: int, order: int) -> int:
        """Move the hole at the end up to where an event belongs."""
        hole = self._end - 4
        while hole > 0:
            parent = ((hole - 4) >> 3) << 2
            if not self._precedes(time_ps, order, parent):
                break
            self._move(parent, hole)
            hole = parent
        return hole

    def _precedes(self, time_ps: int, order: int, at: int) -> bool:
        # Without short cuts, since a branch here could not be predicted.
        tied = (time_ps == self._heap[at]) & (order < self._heap[at + 1])
        return (time_ps < self._heap[at]) | tied

    def _move(self, source: int, target: int) -> None:
        for word in range(4):
            self._heap[target + word] = self._heap[source + word]
