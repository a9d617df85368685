"""Shared bandwidth. Contention is what happens when transfers book the same resource."""

from maiaray.sim.clock import duration_ps


class Resource:
    """A port, network or memory that carries one burst at a time, in order of booking."""

    def __init__(self, name: str, bytes_per_s: int) -> None:
        self.name = name
        self.bytes_per_s = bytes_per_s
        self.free_ps = 0
        self.carried_bytes = 0
        self._last_bytes = 0
        self._last_ps = 0

    def carry_ps(self, size_bytes: int) -> int:
        # Most bursts are as long as the one before, and division is slow.
        if size_bytes != self._last_bytes:
            self._last_bytes = size_bytes
            self._last_ps = duration_ps(size_bytes, self.bytes_per_s)
        return self._last_ps

    def book(self, earliest_ps: int, size_bytes: int) -> int:
        """Queue a burst, and return when it is through."""
        self.free_ps = max(self.free_ps, earliest_ps) + self.carry_ps(size_bytes)
        self.carried_bytes += size_bytes
        return self.free_ps


class Route:
    """The resources that a transfer crosses. They form a pipeline, paced by the slowest."""

    def __init__(self, resources: list[Resource], latency_ps: int) -> None:
        self.resources = resources
        self.latency_ps = latency_ps
        self.slowest_bytes_per_s = min([resource.bytes_per_s for resource in resources])

    def book(self, earliest_ps: int, size_bytes: int) -> int:
        through_ps = earliest_ps
        for resource in self.resources:
            through_ps = max(through_ps, resource.book(earliest_ps, size_bytes))
        return through_ps
