"""Shared bandwidth. Contention is what happens when transfers book the same resource."""

from maiaray.sim.clock import duration_ps


class Resource:
    """A port, network or memory that carries one burst at a time, in order of booking."""

    def __init__(self, name: str, bytes_per_s: int) -> None:
        self.name = name
        self.bytes_per_s = bytes_per_s
        self.free_ps = 0
        self.carried_bytes = 0
        self.outer = False
        """It is HBM, a way to it, or the host link."""
        self.contenders = [0, 0, 0, 0, 0, 0, 0, 0]
        """Unfinished transfers of each priority above the lowest."""
        self._last_bytes = 0
        self._last_ps = 0

    def copy_from(self, other: "Resource") -> None:
        self.free_ps = other.free_ps
        self.carried_bytes = other.carried_bytes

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


class Hop:
    """A resource on a route, which carries `parts` in `whole` of the route's bytes."""

    def __init__(
        self, resource: Resource, parts: int = 1, whole: int = 1, reshaped: bool = False
    ) -> None:
        self.resource = resource
        self.parts = parts
        self.whole = whole
        self.reshaped = reshaped
        """A route's one hop beyond a reshaper, where its elements may be more bytes or fewer."""
        self._last_bytes = 0
        self._last_share = 0

    def share(self, size_bytes: int) -> int:
        if size_bytes != self._last_bytes:
            self._last_bytes = size_bytes
            self._last_share = (size_bytes * self.parts + self.whole - 1) // self.whole
        return self._last_share


class Route:
    """The resources that a transfer crosses. They form a pipeline, paced by the slowest."""

    def __init__(self, hops: list[Hop], latency_ps: int) -> None:
        # Most hops take a burst whole, and going straight to their resources spares cache misses.
        self._whole = tuple([e.resource for e in hops if e.parts == e.whole and not e.reshaped])
        self._others = tuple([hop for hop in hops if hop.parts != hop.whole])
        self._reshaped = next(iter([hop.resource for hop in hops if hop.reshaped]), None)
        self._all = tuple([hop.resource for hop in hops])
        self.latency_ps = latency_ps
        self.outer_latency_ps = 0
        self.to_host = self.held_outside = False
        """The second: whether an outer resource was the slowest for the last burst."""
        self.slowest_bytes_per_s = min(
            [
                -(-hop.resource.bytes_per_s * hop.whole // hop.parts)
                for hop in hops
                if not hop.reshaped
            ]
        )

    def book(self, earliest_ps: int, size_bytes: int, reshaped_bytes: int) -> int:
        through_ps = earliest_ps
        self.held_outside = False
        if self._reshaped is not None:
            through_ps = self._reshaped.book(earliest_ps, reshaped_bytes)
        for resource in self._whole:
            done_ps = resource.book(earliest_ps, size_bytes)
            if done_ps > through_ps:
                through_ps, self.held_outside = done_ps, resource.outer
        for hop in self._others:
            done_ps = hop.resource.book(earliest_ps, hop.share(size_bytes))
            if done_ps > through_ps:
                through_ps, self.held_outside = done_ps, hop.resource.outer
        return through_ps

    def contend(self, priority: int, change: int) -> None:
        if not 0 <= priority < 8:
            raise IndexError(f"there is no priority {priority}")
        for resource in self._all:
            resource.contenders[priority] += change

    def yield_until_ps(self, priority: int) -> int:
        """A burst keeps off a busy resource that a more urgent transfer still needs."""
        until_ps = 0
        for resource in self._all:
            for higher in range(priority + 1, 8):
                if resource.contenders[higher]:
                    until_ps = max(until_ps, resource.free_ps)
        return until_ps
