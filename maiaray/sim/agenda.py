"""A partition's event queues, run a window at a time.

Nothing passes from one node to another in less than a window, so within one the nodes can run one
after another. Each then keeps its own state in the cache, and has a short heap. The order of a
node's own events is the same as with one queue for all.
"""

from array import array

from maiaray.sim.events import NEVER_PS, EventQueue

_NEVER_PS = NEVER_PS


class Agenda:
    def __init__(self, window_ps: int, nodes: int) -> None:
        """With `nodes` at most 1, there is one queue for all."""
        self.window_ps = window_ps
        self.shared = nodes <= 1
        self.queues: list[EventQueue] = [EventQueue() for _ in range(max(nodes, 1))]
        self.due_ps = array("q", bytes(8 * len(self.queues)))
        """No queue has an event before its entry."""
        self.now_ps = 0
        self.horizon_ps = _NEVER_PS

    def restart(self, now_ps: int) -> None:
        self.now_ps = now_ps
        self.horizon_ps = _NEVER_PS
        for place in range(len(self.queues)):
            self.queues[place].restart(now_ps)
            self.due_ps[place] = now_ps

    def refresh(self) -> None:
        """After events were scheduled from outside any event."""
        for place in range(len(self.queues)):
            self.due_ps[place] = self.queues[place].next_ps()

    def next_ps(self) -> int:
        if self.shared:
            return self.queues[0].next_ps()
        next_ps = _NEVER_PS
        for place in range(len(self.queues)):
            next_ps = min(next_ps, self.due_ps[place])
        return next_ps

    def lift_horizon(self) -> None:
        self.horizon_ps = self.queues[0].horizon_ps = _NEVER_PS

    def stop_before(self, time_ps: int) -> None:
        """Unless the queue is shared, that must lie beyond the window that is running."""
        self.horizon_ps = min(self.horizon_ps, time_ps)
        if self.shared:
            self.queues[0].stop_before(time_ps)

    def run(self, most_events: int) -> bool:
        """Fire events before the horizon. False if it stopped early, after about that many."""
        if self.shared:
            finished = self.queues[0].run(most_events)
            self.now_ps = self.queues[0].now_ps
            return finished
        fired = 0
        while fired < most_events:
            next_ps = self.next_ps()
            if next_ps >= self.horizon_ps:
                return True
            self.now_ps = next_ps
            end_ps = min(next_ps + self.window_ps, self.horizon_ps)
            # Each queue's state is on its way to the cache while the one before it runs.
            waiting = -1
            for place in range(len(self.queues)):
                if self.due_ps[place] < end_ps:
                    self.queues[place].preview(end_ps)
                    fired += self._run_window(waiting, end_ps)
                    waiting = place
            fired += self._run_window(waiting, end_ps)
        return False

    def _run_window(self, place: int, end_ps: int) -> int:
        if place < 0:
            return 0
        queue = self.queues[place]
        fired = queue.run_window(end_ps)
        self.due_ps[place] = queue.next_ps()
        return fired
