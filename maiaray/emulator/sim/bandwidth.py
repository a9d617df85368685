"""Shared bandwidth. Contention is what happens when transfers book the same resource."""

import cython

from maiaray.emulator.sim.events import EventQueue
from maiaray.emulator.sim.path_specs import Path, ResourceSpec

if not cython.compiled:
    from maiaray.emulator.sim.resource_structs import (
        HopFields,
        Resource,
        ResourceFields,
        Route,
        RouteFields,
        book,
        hops,
    )


class Bandwidth:
    """Resources are created on first use, so idle parts of a large pod cost nothing."""

    def __init__(self, events: EventQueue) -> None:
        self._events = events
        self._resources: dict[ResourceSpec, int] = {}
        """The structs' addresses."""

    def resource(self, spec: ResourceSpec) -> Resource:
        resource: Resource
        if spec in self._resources:
            resource = cython.cast(Resource, cython.cast(cython.size_t, self._resources[spec]))
            return resource
        resource = cython.cast(Resource, self._events.arena.take(cython.sizeof(ResourceFields)))
        resource.bytes_per_s, resource.outer = spec.bytes_per_s, spec.outer
        self._resources[spec] = cython.cast(cython.size_t, resource)
        self._events.footprint.add(resource, 1)
        return resource

    def lay(self, path: Path) -> Route:
        size_bytes = cython.sizeof(RouteFields) + len(path.legs) * cython.sizeof(HopFields)
        route: Route = cython.cast(Route, self._events.arena.take(size_bytes))
        route.latency_ps, route.outer_latency_ps = path.latency_ps, path.outer_latency_ps
        route.slowest_bytes_per_s, route.to_host = path.slowest_bytes_per_s, path.to_host
        route.count, route.reshapes = len(path.legs), path.legs[0].reshaped
        for at in range(route.count):
            hop = hops(route) + at
            spec, hop.parts, hop.whole, _ = path.legs[at]
            hop.resource = self.resource(spec)
        self._events.footprint.add(route, size_bytes)
        return route

    def carry(self, path: Path, earliest_ps: int, size_bytes: int) -> int:
        """Book one burst on a route of its own, and return when it is through."""
        return book_route(self.lay(path), earliest_ps, size_bytes, size_bytes)

    def carried_bytes(self) -> dict[ResourceSpec, int]:
        return {spec: self.resource(spec).carried_bytes for spec in self._resources}


def book_route(route: Route, earliest_ps: int, size_bytes: int, reshaped_bytes: int) -> int:
    through_ps, held_outside = earliest_ps, False
    for at in range(route.count):
        hop = hops(route) + at
        share_bytes = reshaped_bytes if at < route.reshapes else size_bytes
        if hop.parts != hop.whole:
            share_bytes = (size_bytes * hop.parts + hop.whole - 1) // hop.whole
        done_ps = book(hop.resource, earliest_ps, share_bytes)
        held_outside = hop.resource.outer if done_ps > through_ps else held_outside
        through_ps = max(through_ps, done_ps)
    route.held_outside = held_outside
    return through_ps


def contend(route: Route, priority: int, change: int) -> None:
    if not 0 <= priority < 8:
        raise IndexError(f"there is no priority {priority}")
    for at in range(route.count):
        hops(route)[at].resource.contenders[priority] += change


def yield_until_ps(route: Route, priority: int) -> int:
    """Until when a burst must leave its route's resources to transfers of higher priority."""
    until_ps = 0
    for at in range(route.count):
        resource = hops(route)[at].resource
        for higher in range(priority + 1, 8):
            if resource.contenders[higher]:
                until_ps = max(until_ps, resource.free_ps)
    return until_ps
