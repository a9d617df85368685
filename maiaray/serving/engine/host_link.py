"""A data-parallel rank's links to its host. Each way carries one move at a time."""

from collections.abc import Callable

from maiaray.serving.engine.deployment import KvCapacity
from maiaray.serving.engine.event_loop import EventLoop


class HostLink:
    def __init__(
        self,
        loop: EventLoop,
        move: Callable[[list[int], list[int], bool], tuple[float, float]],
        capacity: KvCapacity,
    ) -> None:
        self._loop, self._move, self._block_bytes = loop, move, capacity.block_bytes
        self._out_free_ns = self._in_free_ns = 0
        self.spilled_bytes = self.restored_bytes = 0
        self.energy_j = 0.0

    def swap(self, here: list[int], there: list[int], outward: bool) -> int:
        """Gives the time of its end. What comes in waits for what leaves, whose place it takes."""
        time_ns, energy_j = self._move(here, there, outward)
        self.energy_j += energy_j
        start_ns = max(self._loop.now_ns, self._out_free_ns)
        if outward:
            self.spilled_bytes += len(here) * self._block_bytes
            self._out_free_ns = start_ns + round(time_ns)
            return self._out_free_ns
        self.restored_bytes += len(here) * self._block_bytes
        self._in_free_ns = max(start_ns, self._in_free_ns) + round(time_ns)
        return self._in_free_ns
