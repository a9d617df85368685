"""An event queue for each node. Nodes run one after another, each as far as it safely can.

That keeps a node's state in the cache and its heap short, and changes no node's order of events.
Nodes are in tiers (chips, then switches), and chips are in groups (trays). A packet takes at least
`window_ps` within a group, and reaches other groups only through the next tier. So the tiers can
advance alternately, by one round trip at a time.
"""

from array import array
from collections.abc import Sequence
from itertools import accumulate, chain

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


class NodeQueues(EventScheduler):
    def __init__(
        self, arena: Arena, tiers: Sequence[Sequence[int]], window_ps: int, hops_ps: Sequence[int]
    ) -> None:
        """Each tier lists its groups' sizes. `hops_ps` are the least latencies between tiers."""
        self._firsts = array("q", accumulate(chain(*tiers), initial=0))
        """The first node of each group."""
        self._first_groups = array("q", accumulate(map(len, tiers), initial=0))
        self._heights_ps = array("q", accumulate(hops_ps, initial=0))
        self._tiers = len(tiers)
        self._window_ps = window_ps
        nodes = sum(chain(*tiers))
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

    def run(self, most_events: int) -> bool:
        fired = 0
        while fired < most_events:
            if self._unawaiting:
                fired += self._run_ahead(most_events - fired)
                continue
            next_ps = self.next_ps()
            if next_ps >= self.horizon_ps:
                return True
            self.now_ps = next_ps
            for tier in range(self._tiers):
                fired += self._run_tier(tier, self._safe_ps(tier))
        return False

    def _due_ps(self, first: int, end: int) -> int:
        due_ps = _NEVER_PS
        for node in range(first, end):
            due_ps = min(due_ps, self._own_ps[node], self.inboxes.first_ps[node])
        return due_ps

    def _safe_ps(self, tier: int) -> int:
        """The time before which no further packet can arrive from another tier."""
        heights_ps, groups = self._heights_ps, self._first_groups
        end_ps = _NEVER_PS
        for other in range(self._tiers):
            due_ps = self._due_ps(self._firsts[groups[other]], self._firsts[groups[other + 1]])
            for neighbour in range(tier - 1, tier + 2, 2):
                if 0 <= neighbour < self._tiers:
                    sends_ps = due_ps + abs(heights_ps[neighbour] - heights_ps[other])
                    end_ps = min(end_ps, sends_ps + abs(heights_ps[neighbour] - heights_ps[tier]))
        return end_ps

    def _run_tier(self, tier: int, end_ps: int) -> int:
        window_ps = 0 if tier else self._window_ps
        fired, waiting = 0, -1
        # Each group's inboxes are prefetched while the group before it runs.
        for group in range(self._first_groups[tier], self._first_groups[tier + 1]):
            if self._due_ps(self._firsts[group], self._firsts[group + 1]) < end_ps:
                for node in range(self._firsts[group], self._firsts[group + 1]):
                    prefetch(cython.cast(Address, self._footprints[node]), 512)
                    self.inboxes.fetch(node)
                if waiting >= 0:
                    fired += self._run_group(waiting, end_ps, window_ps)
                waiting = group
        return fired + (self._run_group(waiting, end_ps, window_ps) if waiting >= 0 else 0)

    def _run_group(self, group: int, end_ps: int, window_ps: int) -> int:
        first, end, fired = self._firsts[group], self._firsts[group + 1], 0
        if len(self.queues) > _MOST_IN_THE_CACHE:
            self._warm(first, end, end_ps)
        far_ps = end_ps + _FAR_WINDOWS * self._window_ps
        # The horizon may come nearer meanwhile, but never into the window that is running.
        while (next_ps := self._due_ps(first, end)) < min(end_ps, self.horizon_ps):
            stop_ps = min(next_ps + window_ps if window_ps else end_ps, end_ps, self.horizon_ps)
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
