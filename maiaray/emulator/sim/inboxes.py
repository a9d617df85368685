# cython: overflowcheck=False
# The only sums here are positions, and differences of times that the clock holds.
"""Events that nodes send to each other.

Posting one touches nothing of its node but the end of a list. The node sorts all that are due in a
window at once, which is quicker than a heap, and so knows what it will need a few events ahead.
"""

import cython

from maiaray.emulator.sim.arena import Arena
from maiaray.emulator.sim.events import NEVER_PS, EventQueue, Handler

if not cython.compiled:
    from typing import TypeAlias

    from maiaray.emulator.sim.moments import Event, EventFields, earlier, fill, precedes, sort
    from maiaray.emulator.sim.pointers import Address, prefetch

    Numbers: TypeAlias = list[int]
    Events: TypeAlias = list[Event]

_NEVER_PS = NEVER_PS
_FEW, _MOVES_EACH, _AHEAD = 8, 32, 6


class Inboxes:
    """An event's argument is the address of what arrives, whose first lines are fetched."""

    def __init__(self, arena: Arena, nodes: int) -> None:
        self._arena = arena
        self.first_ps: Numbers = cython.cast(Numbers, self._arena.take(8 * nodes))
        self._counts: Numbers = cython.cast(Numbers, self._arena.take(8 * nodes))
        self._capacities: Numbers = cython.cast(Numbers, self._arena.take(8 * nodes))
        self._events: Events = cython.cast(Events, self._arena.take(8 * nodes))
        self._room = 0
        for place in range(nodes):
            self.clear(place)

    def post(self, place: int, time_ps: int, order: int, handler: Address, argument: int) -> None:
        count = self._counts[place]
        if count == self._capacities[place]:
            self._grow(place)
        fill(self._events[place] + count, time_ps, order, handler, argument)
        prefetch(self._events[place] + (count + 4), 1)
        self._counts[place] = count + 1
        self.first_ps[place] = min(self.first_ps[place], time_ps)

    def clear(self, place: int) -> None:
        self._counts[place] = 0
        self.first_ps[place] = _NEVER_PS

    def fetch(self, place: int) -> None:
        prefetch(self._events[place], min(self._counts[place], 64) * cython.sizeof(EventFields))

    def preview(self, place: int, end_ps: int, deeply: bool) -> None:
        """Ask for the first few arrivals or, once those are here, for what they lead to."""
        for at in range(min(self._counts[place], _FEW)):
            event = self._events[place] + at
            if event.time_ps < end_ps and deeply:
                cython.cast(Handler, event.handler).preview(event.argument)
            elif event.time_ps < end_ps:
                prefetch(cython.cast(Address, event.argument), 160)

    def run(self, place: int, queue: EventQueue, end_ps: int, far_ps: int) -> int:
        """Fire a node's events before `end_ps`, its own and those sent to it, and count them.

        Those from `far_ps` on go to its queue, so that they are not looked at in every window. One
        that is late for a node that has run ahead fires at once.
        """
        count = self._take_due(place, queue, end_ps, far_ps) if self.first_ps[place] < end_ps else 0
        events, fired = self._sorted, count
        for at in range(-2 * _AHEAD if count > 1 else 0, count):
            if at + 2 * _AHEAD < count:
                prefetch(cython.cast(Address, events[at + 2 * _AHEAD].argument), 160)
            if 0 <= at + _AHEAD < count:
                event = events + (at + _AHEAD)
                cython.cast(Handler, event.handler).preview(event.argument)
            if at >= 0:
                event = events + at
                fired += queue.run_before(event.time_ps, event.order)
                queue.now_ps = max(queue.now_ps, event.time_ps)
                cython.cast(Handler, event.handler).fire(event.argument)
        return fired + queue.run_before(end_ps, 0)

    def _take_due(self, place: int, queue: EventQueue, end_ps: int, far_ps: int) -> int:
        if self._counts[place] > self._room:
            self._room = 2 * self._counts[place]
            size_bytes = self._room * cython.sizeof(EventFields)
            self._due: Event = cython.cast(Event, self._arena.take(size_bytes))
            self._sorted: Event = cython.cast(Event, self._arena.take(size_bytes))
            self._buckets: Numbers = cython.cast(Numbers, self._arena.take(16 * self._room))
        events, first_ps, next_ps = self._events[place], self.first_ps[place], _NEVER_PS
        count = kept = 0
        for at in range(self._counts[place]):
            event = events + at
            if event.time_ps < end_ps:
                self._due[count] = event[0]
                count += 1
            elif event.time_ps < far_ps or event.time_ps <= queue.now_ps:
                next_ps = min(next_ps, event.time_ps)
                events[kept] = event[0]
                kept += 1
            else:
                handler = cython.cast(Handler, event.handler)
                queue.schedule(event.time_ps, event.order, handler, event.argument)
        self._counts[place], self.first_ps[place] = kept, next_ps
        if count > _FEW:
            self._spread(count, first_ps, end_ps)
        else:
            self._due, self._sorted = self._sorted, self._due
        _finish_sorting(self._sorted, count)
        return count

    def _spread(self, count: int, first_ps: int, end_ps: int) -> None:
        """Nearly sort them, by dealing them into equal stretches of time."""
        shift = 0
        while (end_ps - first_ps) >> shift >= 2 * count:
            shift += 1
        buckets, starts, total = ((end_ps - first_ps) >> shift) + 1, self._buckets, 0
        for bucket in range(buckets):
            starts[bucket] = 0
        for at in range(count):
            starts[(self._due[at].time_ps - first_ps) >> shift] += 1
        for bucket in range(buckets):
            starts[bucket], total = total, total + starts[bucket]
        for at in range(count):
            bucket = (self._due[at].time_ps - first_ps) >> shift
            self._sorted[starts[bucket]] = self._due[at]
            starts[bucket] += 1

    def _grow(self, place: int) -> None:
        self._capacities[place] = max(2 * self._counts[place], 8)
        room = self._arena.take(self._capacities[place] * cython.sizeof(EventFields))
        events = cython.cast(Event, room)
        for at in range(self._counts[place]):
            events[at] = self._events[place][at]
        self._events[place] = events


def _finish_sorting(events: Event, count: int) -> None:
    """By insertion, unless they turn out to be far from sorted."""
    moves = 0
    for at in range(1, count):
        if precedes(events + at, events + (at - 1)):
            event, hole = events[at], at
            while hole and earlier(
                event.time_ps, event.order, events[hole - 1].time_ps, events[hole - 1].order
            ):
                events[hole] = events[hole - 1]
                hole -= 1
            events[hole] = event
            moves += at - hole
            if moves > _MOVES_EACH * count:
                sort(events, count)
                return
