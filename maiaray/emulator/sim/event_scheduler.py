"""Runs a partition's events up to a horizon, the time that it may safely reach."""

from maiaray.emulator.sim.arena import Arena
from maiaray.emulator.sim.events import NEVER_PS, EventQueue

_NEVER_PS = NEVER_PS


class EventScheduler:
    """One event queue for all nodes, so that any event can stop the clock at once."""

    def __init__(self, arena: Arena, queues: int = 1) -> None:
        self.queues: list[EventQueue] = [EventQueue(arena) for _ in range(queues)]
        self.now_ps = 0
        self.horizon_ps = _NEVER_PS

    def restart(self, now_ps: int) -> None:
        self.now_ps = now_ps
        self.horizon_ps = _NEVER_PS
        for queue in self.queues:
            queue.restart(now_ps)

    def refresh(self) -> None:
        """Call this after scheduling events from outside an event handler."""

    def next_ps(self) -> int:
        return self.queues[0].next_ps()

    def lift_horizon(self) -> None:
        self.horizon_ps = self.queues[0].horizon_ps = _NEVER_PS

    def stop_before(self, time_ps: int) -> None:
        self.horizon_ps = min(self.horizon_ps, time_ps)
        self.queues[0].stop_before(time_ps)

    def run(self, most_events: int) -> bool:
        """Fire events before the horizon. False if it stopped early, after about that many."""
        finished = self.queues[0].run(most_events)
        self.now_ps = self.queues[0].now_ps
        return finished
