"""The structs for one chip's shared resources and the routes over them."""

from typing import TypeAlias

from maiaray.emulator.sim.pointers import Pointer

class Resource(Pointer):
    free_ps: int
    carried_bytes: int
    last_bytes: int
    last_ps: int
    """Most bursts are as long as the one before, and division is slow."""
    bytes_per_s: int
    outer: bool
    contenders: list[int]
    """Unfinished transfers of each priority above the lowest."""

class Hop(Pointer):
    resource: Resource
    parts: int
    whole: int

class Route(Pointer):
    """Its `count` hops follow it in memory."""

    latency_ps: int
    outer_latency_ps: int
    slowest_bytes_per_s: int
    count: int
    reshapes: bool
    """Its first hop is on the far side of a reshaper, so it carries the converted size."""
    to_host: bool
    held_outside: bool
    """Whether HBM or the host link was the bottleneck of the last burst."""

ResourceFields: TypeAlias = Resource
HopFields: TypeAlias = Hop
RouteFields: TypeAlias = Route

def hops(route: Route) -> Hop: ...
def carry_ps(resource: Resource, size_bytes: int) -> int: ...
def book(resource: Resource, earliest_ps: int, size_bytes: int) -> int:
    """Queue a burst, and return when it is through."""
