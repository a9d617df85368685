# cython: overflowcheck=False
# The only sums here are positions in the heap, and times are checked on entry.
"""The event queue, and the only place that says in which order things happen.

Events go by (time, phase, source, that source's own counter). None of the four depends on which
chips share a queue, so neither does the order that any one chip sees.
"""

import cython

from maiaray.emulator.sim.arena import Arena
from maiaray.emulator.sim.cache_footprint import Footprint
from maiaray.errors import ProgramError

if not cython.compiled:
    from ctypes import memmove

    from maiaray.emulator.sim.event_struct import Event, EventFields, earlier, fill, precedes, sort
    from maiaray.emulator.sim.pointers import Address

NEVER_PS = 1 << 62
_NEVER_PS = NEVER_PS  # the same as a C integer

CHIP_PHASE = 0
ARRIVAL_PHASE = 1
TRANSMIT_PHASE = 2
"""Last, so that a send sees everything else that happens at its instant."""

_SOURCE_LIMIT = 1 << 17
_COUNTER_LIMIT = 1 << 44
_MOST_SOON = 63


def event_order(phase: int, source: int, counter: int) -> int:
    """The rank of an event among those of its instant. A counter may simply be added to it."""
    if not (0 <= source < _SOURCE_LIMIT and 0 <= counter < _COUNTER_LIMIT):
        raise OverflowError(f"source {source} or its counter {counter} is out of range")
    return (phase * _SOURCE_LIMIT + source) * _COUNTER_LIMIT + counter


class Handler:
    def fire(self, argument: int) -> None:
        raise TypeError(f"{type(self).__name__} handles no events")

    def preview(self, argument: int) -> None:
        """Prefetch what the event will need. This must change no state."""

    def preview_further(self, argument: int) -> None:
        """Prefetch what that in turn points to."""

    def warm(self) -> None:
        """Prefetch what this handler's next few events may need."""


class EventQueue:
    """A 4-ary heap, plus a short sorted array of events that are due soon.

    The root stays vacant while its event fires. Most events schedule another, which then takes the
    root's place and sinks only a little way. Both end in sentinels at `NEVER_PS`.
    """

    def __init__(self, arena: Arena) -> None:
        self.arena = arena
        self.footprint = Footprint()
        self._handlers: list[Handler] = []
        self._soon: Event = cython.cast(
            Event, self.arena.take((_MOST_SOON + 1) * cython.sizeof(EventFields))
        )
        self._size = 0
        self._grow(9)
        self.restart(0)
        self.footprint.add_object(self)
        self.footprint.add(self._soon, 4 * cython.sizeof(EventFields))

    def register(self, handler: Handler) -> None:
        """Before its first event, since events do not keep their handlers alive."""
        self._handlers.append(handler)
        self.footprint.add_object(handler)

    def restart(self, now_ps: int) -> None:
        for at in range(self._size):
            self._heap[at].time_ps = _NEVER_PS
        self._size = self._head = self._tail = 0
        self._soon.time_ps = _NEVER_PS
        self._vacant = False
        self.now_ps = now_ps
        self.horizon_ps = _NEVER_PS
        self.awaited = 0
        """How many transfers its handlers are waiting on other nodes for."""

    def next_ps(self) -> int:
        self._fill_root()
        return min(self._heap.time_ps, self._soon[self._head].time_ps)

    def stop_before(self, time_ps: int) -> None:
        self.horizon_ps = min(self.horizon_ps, time_ps)

    def schedule(self, time_ps: int, order: int, handler: Handler, argument: int) -> None:
        if not self.now_ps <= time_ps < _NEVER_PS:
            self._refuse(time_ps)
        if self._vacant:
            self._vacant = False
            event = self._sink(time_ps, order)
        else:
            if self._size == self._capacity:
                self._grow(4 * self._size + 1)
            self._size += 1
            event = self._rise(time_ps, order)
        fill(event, time_ps, order, cython.cast(Address, handler), argument)

    def schedule_soon(self, time_ps: int, order: int, handler: Handler, argument: int) -> None:
        """As `schedule`, but quicker for an event that will be among the next few."""
        if self._tail == _MOST_SOON and self._head:
            self._tail -= self._head
            size_bytes = (self._tail + 1) * cython.sizeof(EventFields)
            memmove(
                cython.cast(Address, self._soon),
                cython.cast(Address, self._soon + self._head),
                size_bytes,
            )
            self._head = 0
        if self._tail == _MOST_SOON or not self.now_ps <= time_ps < _NEVER_PS:
            self.schedule(time_ps, order, handler, argument)
        else:
            soon, at = self._soon, self._tail
            self._tail += 1
            soon[self._tail].time_ps = _NEVER_PS
            while at > self._head and earlier(
                time_ps, order, soon[at - 1].time_ps, soon[at - 1].order
            ):
                soon[at] = soon[at - 1]
                at -= 1
            fill(soon + at, time_ps, order, cython.cast(Address, handler), argument)

    def run(self, most_events: int) -> bool:
        """Fire events before the horizon. False if `most_events` ended the run early."""
        while most_events and self._fire_before(self.horizon_ps, 0):
            most_events -= 1
        return most_events > 0

    def run_before(self, time_ps: int, order: int) -> int:
        """Fire all events before (`time_ps`, `order`), ignoring the horizon, and count them."""
        fired = 0
        while self._fire_before(time_ps, order):
            fired += 1
        return fired

    def run_unawaited(self, most_events: int) -> int:
        """Fire events, ignoring the horizon, while no transfer is awaited, and count them."""
        fired = 0
        while fired < most_events and not self.awaited and self._fire_before(_NEVER_PS, 0):
            fired += 1
        return fired

    def warm(self, end_ps: int) -> None:
        """Prefetch what the first few events before `end_ps` will need."""
        for at in range(min(self.count(), 32)):
            event = self.event(at)
            if event.time_ps < end_ps:
                cython.cast(Handler, event.handler).preview(event.argument)
        self._handlers[0].warm()

    def count(self) -> int:
        self._fill_root()
        return self._size + self._tail - self._head

    def event(self, number: int) -> Event:
        """One of the `count()` pending events, which are numbered in no particular order."""
        if number < self._size:
            return self._heap + number
        return self._soon + (self._head + number - self._size)

    def in_order(self) -> Event:
        """The `count()` pending events, sorted. Their times may change if their order stays."""
        for at in range(self._head, self._tail):
            event = self._soon + at
            handler = cython.cast(Handler, event.handler)
            self.schedule(event.time_ps, event.order, handler, event.argument)
        self._head = self._tail = 0
        self._soon.time_ps = _NEVER_PS
        self._fill_root()
        sort(self._heap, self._size)
        return self._heap

    def _fire_before(self, time_ps: int, order: int) -> bool:
        self._fill_root()
        event = self._soon + self._head
        is_soon = precedes(event, self._heap)
        if not is_soon:
            event = self._heap
        if not earlier(event.time_ps, event.order, time_ps, order):
            return False
        self.now_ps = event.time_ps
        handler, argument = event.handler, event.argument
        if not is_soon:
            self._vacant = True
        elif self._head + 1 < self._tail:
            self._head += 1
        else:
            self._head = self._tail = 0
            self._soon.time_ps = _NEVER_PS
        cython.cast(Handler, handler).fire(argument)
        return True

    def _refuse(self, time_ps: int) -> None:
        if time_ps < self.now_ps:
            raise OverflowError(f"an event for {time_ps} ps came at {self.now_ps} ps")
        raise ProgramError("The modelled time passes 53 days, which is all that the clock holds.")

    def _grow(self, capacity: int) -> None:
        """`capacity` is 4n + 1, so that every parent has all four children."""
        room = self.arena.take((capacity + 1) * cython.sizeof(EventFields))
        # Offset by one event, so that each group of four children starts on a cache line.
        heap: Event = cython.cast(Event, room) + 1
        for at in range(capacity):
            if at < self._size:
                heap[at] = self._heap[at]
            else:
                heap[at].time_ps = _NEVER_PS
        self._heap: Event = heap
        self._capacity = capacity
        self.footprint.add(heap, min(capacity, 13) * cython.sizeof(EventFields))

    def _fill_root(self) -> None:
        if self._vacant:
            self._vacant = False
            self._size -= 1
            last = self._heap + self._size
            time_ps, last.time_ps = last.time_ps, _NEVER_PS
            if self._size:
                order = last.order
                fill(self._sink(time_ps, order), time_ps, order, last.handler, last.argument)

    def _sink(self, time_ps: int, order: int) -> Event:
        """Move the hole at the root down to where an event belongs."""
        heap, hole, child = self._heap, 0, 1
        while child < self._size:
            left = child + precedes(heap + (child + 1), heap + child)
            right = child + 2 + precedes(heap + (child + 3), heap + (child + 2))
            child = left + (right - left) * precedes(heap + right, heap + left)
            if earlier(time_ps, order, heap[child].time_ps, heap[child].order):
                break
            heap[hole] = heap[child]
            hole = child
            child = 4 * hole + 1
        return heap + hole

    def _rise(self, time_ps: int, order: int) -> Event:
        """Move the hole at the end up to where an event belongs."""
        heap, hole = self._heap, self._size - 1
        while hole > 0:
            parent = (hole - 1) >> 2
            if not earlier(time_ps, order, heap[parent].time_ps, heap[parent].order):
                break
            heap[hole] = heap[parent]
            hole = parent
        return heap + hole
