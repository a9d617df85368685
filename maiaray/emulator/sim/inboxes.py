# cython: overflowcheck=False
# The only sums here are positions, and differences of times that the clock holds.
"""Events that nodes send to each other.

Posting one only appends to the target node's list. The node sorts all that are due in a
window at once, which is quicker than a heap, and so knows what it will need a few events ahead.
"""

import cython

from maiaray.emulator.sim.arena import Arena
from maiaray.emulator.sim.events import NEVER_PS, EventQueue, Handler

if not cython.compiled:
    from typing import TypeAlias

    from maiaray.emulator.sim.event_struct import Event, EventFields, earlier, fill, precedes, sort
    from maiaray.emulator.sim.pointers import Address, prefetch

    Numbers: TypeAlias = list[int]
    Events: TypeAlias = list[Event]

_NEVER_PS = NEVER_PS
_FEW, _MOVES_EACH, _AHEAD = 8, 32, 6


class Inboxes:
    """One list for each node. An event's argument is a packet's address, used for prefetching."""

    def __init__(self, arena: Arena, nodes: int) -> None:
        self._arena = arena
        self.first_ps: Numbers = cython.cast(Numbers, self._arena.take(8 * nodes))
        self._counts: Numbers = cython.cast(Numbers, self._arena.take(8 * nodes))
        self._capacities: Numbers = cython.cast(Numbers, self._arena.take(8 * nodes))
        self._events: Events = cython.cast(Events, self._arena.take(8 * nodes))
        self._room = 0
        for node in range(nodes):
            self.clear(node)

    def post(self, node: int, time_ps: int, order: int, handler: Address, argument: int) -> None:
        count = self._counts[node]
        if count == self._capacities[node]:
            self._grow(node)
        fill(self._events[node] + count, time_ps, order, handler, argument)
        prefetch(self._events[node] + (count + 4), 1)
        self._counts[node] = count + 1
        self.first_ps[node] = min(self.first_ps[node], time_ps)

    def clear(self, node: int) -> None:
        self._counts[node] = 0
        self.first_ps[node] = _NEVER_PS

    def empty_into(self, node: int, queue: EventQueue) -> None:
        for at in range(self._counts[node]):
            event = self._events[node] + at
            handler = cython.cast(Handler, event.handler)
            queue.schedule(event.time_ps, event.order, handler, event.argument)
        self.clear(node)

    def fetch(self, node: int) -> None:
        prefetch(self._events[node], min(self._counts[node], 64) * cython.sizeof(EventFields))

    def preview(self, node: int, end_ps: int, deeply: bool) -> None:
        """Prefetch the first few packets or, if `deeply`, the state that they point to."""
        for at in range(min(self._counts[node], _FEW)):
            event = self._events[node] + at
            if event.time_ps < end_ps and deeply:
                cython.cast(Handler, event.handler).preview(event.argument)
            elif event.time_ps < end_ps:
                prefetch(cython.cast(Address, event.argument), 160)

    def run(self, node: int, queue: EventQueue, end_ps: int, far_ps: int) -> int:
        """Fire a node's events before `end_ps`, its own and those sent to it, and count them.

        Those from `far_ps` on go to its queue, so that they are not looked at in every window. One
        that is late for a node that has run ahead fires at once.
        """
        count = self._take_due(node, queue, end_ps, far_ps) if self.first_ps[node] < end_ps else 0
        events, fired = self._sorted, count
        for at in range(-2 * _AHEAD if count > 1 else 0, count):
            if at + 2 * _AHEAD < count:
                prefetch(cython.cast(Address, events[at + 2 * _AHEAD].argument), 160)
            if 0 <= at + _AHEAD < count:
                event = events + (at + _AHEAD)
                cython.cast(Handler, event.handler).preview(event.argument)
            if 0 <= at + _AHEAD // 2 < count:
                event = events + (at + _AHEAD // 2)
                cython.cast(Handler, event.handler).preview_further(event.argument)
            if at >= 0:
                event = events + at
                fired += queue.run_before(event.time_ps, event.order)
                queue.now_ps = max(queue.now_ps, event.time_ps)
                cython.cast(Handler, event.handler).fire(event.argument)
        return fired + queue.run_before(end_ps, 0)

    def _take_due(self, node: int, queue: EventQueue, end_ps: int, far_ps: int) -> int:
        if self._counts[node] > self._room:
            self._room = 2 * self._counts[node]
            size_bytes = self._room * cython.sizeof(EventFields)
            self._due: Event = cython.cast(Event, self._arena.take(size_bytes))
            self._sorted: Event = cython.cast(Event, self._arena.take(size_bytes))
            self._buckets: Numbers = cython.cast(Numbers, self._arena.take(16 * self._room))
        events, first_ps, next_ps = self._events[node], self.first_ps[node], _NEVER_PS
        count = kept = 0
        for at in range(self._counts[node]):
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
        self._counts[node], self.first_ps[node] = kept, next_ps
        if count > _FEW:
            self._spread(count, first_ps, end_ps)
        else:
            self._due, self._sorted = self._sorted, self._due
        _finish_sorting(self._sorted, count)
        return count

    def _spread(self, count: int, first_ps: int, end_ps: int) -> None:
        """Roughly sort the due events, into buckets of equal duration."""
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

    def _grow(self, node: int) -> None:
        self._capacities[node] = max(2 * self._counts[node], 8)
        room = self._arena.take(self._capacities[node] * cython.sizeof(EventFields))
        events = cython.cast(Event, room)
        for at in range(self._counts[node]):
            events[at] = self._events[node][at]
        self._events[node] = events


def _finish_sorting(events: Event, count: int) -> None:
    """Insertion sort, falling back to qsort if the events are far from sorted."""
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
