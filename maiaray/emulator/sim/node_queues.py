"""An event queue for each node. Nodes run one after another, each as far as it safely can.

That keeps a node's state in the cache and its heap short, and changes no node's order of events.
A packet takes at least `direct_ps` within a tray, and reaches other trays only through its rack's
leaves, and other racks only through the spines. So a rack runs alone for a round trip to the
spines, and within that its leaves and its trays advance alternately, by one round trip at a time.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain
from typing import NamedTuple

import cython

from maiaray.emulator.sim.arena import Arena
from maiaray.emulator.sim.cache_footprint import Footprint
from maiaray.emulator.sim.event_scheduler import EventScheduler
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.emulator.sim.inboxes import Inboxes

if not cython.compiled:
    from maiaray.emulator.sim.pointers import Address, prefetch

_NEVER_PS = NEVER_PS
_MOST_IN_THE_CACHE, _FAR_WINDOWS = 32, 8


class Layout(NamedTuple):
    """Nodes are numbered rack by rack, each with its chips before its leaves. Spines come last."""

    racks: Sequence[tuple[Sequence[int], int]]
    """For each, how many chips each of its trays has, and how many leaves there are."""
    spines: int
    direct_ps: int
    rack_ps: int
    pod_ps: int
    """The least latencies from chip to chip, to a leaf, and from that to a spine."""


class NodeQueues(EventScheduler):
    def __init__(self, arena: Arena, layout: Layout) -> None:
        parts = [part for trays, leaves in layout.racks for part in (trays, [1] * leaves)]
        parts.append([1] * layout.spines)
        self._firsts = array("q", accumulate(chain(*parts), initial=0))
        """The first node of each group: a tray, or one switch."""
        self._first_groups = array("q", accumulate(map(len, parts), initial=0))
        """Of each part: a rack's trays, its leaves, and at the end the spines."""
        self._spines = len(parts) - 1
        self._window_ps, self._rack_ps, self._pod_ps = layout[2:]
        self.chips_lead_ps = 0
        """How far chips may pass the horizon, if what it holds back comes through their leaves."""
        self.spines_lead_ps = 0
        """The same for the spines. It may be negative."""
        nodes = sum(chain(*parts))
        EventScheduler.__init__(self, arena, nodes)
        self.inboxes = Inboxes(arena, nodes)
        self._own_ps = array("q", [0] * nodes)
        """For each node, a lower bound on the time of its queue's next event."""
        self._footprints: list[Footprint] = [queue.footprint for queue in self.queues]
        self.runs_ahead = False
        """Whether a chip that awaits no transfer may run on, since no packet can affect it."""
        self._unawaiting: list[int] = []

    def restart(self, now_ps: int) -> None:
        EventScheduler.restart(self, now_ps)
        self._unawaiting = []
        for node in range(len(self.queues)):
            self.inboxes.clear(node)
            self._own_ps[node] = now_ps

    def refresh(self) -> None:
        for node in range(len(self.queues)):
            self._own_ps[node] = self.queues[node].next_ps()

    def next_ps(self) -> int:
        return self._due_ps(0, len(self.queues))

    def tiers_due_ps(self) -> tuple[int, int]:
        """The earliest that a leaf could send, and a spine, unless the other sends it something."""
        leaves_ps = min(self._all_due_ps(0) + self._rack_ps, self._all_due_ps(1))
        return leaves_ps, self._part_due_ps(self._spines)

    def run(self, most_events: int) -> bool:
        fired = 0
        while fired < most_events:
            if self._unawaiting:
                fired += self._run_ahead(most_events - fired)
                continue
            chips_ps, leaves_ps = self._all_due_ps(0), self._all_due_ps(1)
            spines_ps = self._part_due_ps(self._spines)
            racks_wait = chips_ps >= self._chips_horizon_ps() and leaves_ps >= self.horizon_ps
            if racks_wait and spines_ps >= self.horizon_ps + self.spines_lead_ps:
                return True
            self.now_ps = min(chips_ps, leaves_ps, spines_ps)
            up_ps = min(chips_ps + self._rack_ps, leaves_ps) + self._pod_ps
            for trays in range(0, self._spines, 2):
                fired += self._run_rack(trays, min(up_ps, spines_ps) + self._pod_ps)
            spines_end_ps = self.horizon_ps + self.spines_lead_ps
            if (spines_ps := self._part_due_ps(self._spines)) < spines_end_ps:
                leaves_ps = min(self._all_due_ps(1), spines_ps + self._pod_ps)
                up_ps = min(self._all_due_ps(0) + self._rack_ps, leaves_ps) + self._pod_ps
                fired += self._run_part(self._spines, min(up_ps, spines_end_ps), 0, True)
        return False

    def _run_rack(self, trays: int, down_ps: int) -> int:
        """No further packet comes down from the spines before `down_ps`."""
        leaves, rack_ps, fired = trays + 1, self._rack_ps, 0
        chips_ps, leaves_ps = self._part_due_ps(trays), self._part_due_ps(leaves)
        cold = many = len(self.queues) > _MOST_IN_THE_CACHE
        while not self._unawaiting or not fired:
            end_ps = min(min(chips_ps, leaves_ps + rack_ps) + rack_ps, down_ps, self.horizon_ps)
            leaves_run = leaves_ps < end_ps
            if leaves_run:
                fired += self._run_part(leaves, end_ps, 0, many)
                chips_ps, leaves_ps = self._part_due_ps(trays), self._part_due_ps(leaves)
            end_ps = min(leaves_ps, chips_ps + rack_ps, down_ps) + rack_ps
            if chips_ps < min(end_ps, self._chips_horizon_ps()):
                fired += self._run_part(trays, end_ps, self._window_ps, cold)
                cold = False
                chips_ps, leaves_ps = self._part_due_ps(trays), self._part_due_ps(leaves)
            elif not leaves_run:
                break
        return fired

    def _chips_horizon_ps(self) -> int:
        return min(self.horizon_ps + self.chips_lead_ps, _NEVER_PS)

    def _all_due_ps(self, first_part: int) -> int:
        """Of every rack's trays, or from 1 its leaves."""
        due_ps = _NEVER_PS
        for part in range(first_part, self._spines, 2):
            due_ps = min(due_ps, self._part_due_ps(part))
        return due_ps

    def _part_due_ps(self, part: int) -> int:
        first, end = self._first_groups[part], self._first_groups[part + 1]
        return self._due_ps(self._firsts[first], self._firsts[end])

    def _due_ps(self, first: int, end: int) -> int:
        due_ps = _NEVER_PS
        for node in range(first, end):
            due_ps = min(due_ps, self._own_ps[node], self.inboxes.first_ps[node])
        return due_ps

    def _run_part(self, part: int, end_ps: int, window_ps: int, cold: bool) -> int:
        """`window_ps` is 0 for switches, which send each other nothing. If `cold`, prefetch."""
        fired, waiting = 0, -1
        # Each group's inboxes are prefetched while the group before it runs.
        for group in range(self._first_groups[part], self._first_groups[part + 1]):
            if self._due_ps(self._firsts[group], self._firsts[group + 1]) < end_ps:
                for node in range(self._firsts[group], self._firsts[group + 1]):
                    prefetch(cython.cast(Address, self._footprints[node]), 512)
                    self.inboxes.fetch(node)
                if waiting >= 0:
                    fired += self._run_group(waiting, end_ps, window_ps, cold)
                waiting = group
        return fired + (self._run_group(waiting, end_ps, window_ps, cold) if waiting >= 0 else 0)

    def _run_group(self, group: int, end_ps: int, window_ps: int, cold: bool) -> int:
        first, end, fired = self._firsts[group], self._firsts[group + 1], 0
        if cold:
            self._warm(first, end, end_ps)
        far_ps = end_ps + _FAR_WINDOWS * self._window_ps
        # The horizon may come nearer meanwhile, but never into the window that is running.
        while True:
            if window_ps:
                end_ps = min(end_ps, self._chips_horizon_ps())
            if (next_ps := self._due_ps(first, end)) >= end_ps:
                break
            stop_ps = min(next_ps + window_ps, end_ps) if window_ps else end_ps
            for node in range(first, end):
                if self._due_ps(node, node + 1) < stop_ps:
                    queue = self.queues[node]
                    fired += self.inboxes.run(node, queue, stop_ps, far_ps)
                    self._own_ps[node] = queue.next_ps()
                    if self.runs_ahead and window_ps and not queue.awaited:
                        self._unawaiting.append(node)
        return fired

    def _warm(self, first: int, end: int, end_ps: int) -> None:
        """Prefetch in two passes, since the second follows pointers that the first fetched."""
        for node in range(first, end):
            if self._due_ps(node, node + 1) < end_ps:
                self.inboxes.preview(node, end_ps, False)
                self._footprints[node].fetch()
        for node in range(first, end):
            if self._due_ps(node, node + 1) < end_ps:
                self.inboxes.preview(node, end_ps, True)
                self.queues[node].warm(end_ps)

    def _run_ahead(self, most_events: int) -> int:
        node = self._unawaiting[len(self._unawaiting) - 1]
        queue = self.queues[node]
        fired = queue.run_unawaited(most_events)
        self._own_ps[node] = queue.next_ps()
        if fired < most_events:
            self._unawaiting.pop()
        return fired
