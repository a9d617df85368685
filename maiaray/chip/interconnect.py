"""The chip's shared resources, and which of them a move crosses."""

from collections.abc import Iterator
from typing import NamedTuple

from maiaray.chip.places import (
    EVERY_CLUSTER_PLACE,
    HOST_PLACE,
    clock_hz_at,
    cluster_at,
    place_of,
    stacks_at,
    unit_at,
)
from maiaray.isa.expr import high
from maiaray.isa.program import Level
from maiaray.sim.bandwidth import Hop, Resource, Route
from maiaray.sim.clock import duration_ps
from maiaray.systems.schema import System

_PPM = 10**6


class Metered(NamedTuple):
    resource: Resource
    kind: str
    """What resources of its sort are called together."""
    place: int
    """The unit in whose clock domain it lies."""
    copies: int = 1
    """It stands for that many, which carry the same at the same times."""


class Interconnect:
    """Resources come into being when first used, so idle parts of a large pod cost nothing."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._routes: dict[tuple[int, int, int, int], Route] = {}
        self.resources: dict[str, Metered] = {}
        self._stacks_apart = False

    def separate_stacks(self) -> None:
        """Until a buffer lies in only some of HBM's stacks, the first stands for all."""
        if self._stacks_apart:
            return
        first = self._stack(0)
        self._stacks_apart = True
        self._routes.clear()
        self.resources[first.name] = Metered(first, "HBM", 0)
        for stack in range(1, self._system.hbm.stacks):
            self._stack(stack).copy_from(first)

    def route(self, mover: int, lane: int, source: int, target: int) -> Route:
        """The route of a move by DMA engine `lane` of the unit at `mover`; by a NIC if negative."""
        key = (mover, lane, source, target)
        if key not in self._routes:
            self._routes[key] = self._build(*key)
        return self._routes[key]

    def _build(self, mover: int, lane: int, source: int, target: int) -> Route:
        system = self._system
        level, _ = unit_at(mover, system.chip)
        engine = (system.device, system.cluster, system.tile)[level]
        latency_ps = duration_ps(engine.dma_latency_cycles, clock_hz_at(mover, system))
        hops = []
        if lane >= 0:
            kind, rate = f"{level.name.lower()} DMA", engine.dma_bandwidth_bytes_per_cycle
            hops.append(Hop(self._clocked(kind, mover, rate, f" {lane}")))
        if level == Level.TILE:
            return Route([*hops, *self._tile_hops(mover, source, target)], latency_ps)
        ends = [source, target]
        if target == EVERY_CLUSTER_PLACE:
            ends[1:] = [self._cluster_place(cluster) for cluster in range(system.chip.clusters)]
        clusters = [end for end in ends if end > 0]
        hops += [Hop(self._sram(end)) for end in clusters]
        if not source == target == mover:
            rate = system.noc.port_bandwidth_bytes_per_cycle * system.clock.network_hz
            hops += [Hop(self._resource("cluster port", end, rate)) for end in clusters]
            hops.append(
                Hop(self._clocked("global network", 0, system.noc.global_bandwidth_bytes_per_cycle))
            )
        inner_ps = latency_ps
        for end, way in ((source, " to the chip"), (target, " from the chip")):
            if end == HOST_PLACE:
                hops.append(
                    Hop(self._resource("host link", 0, system.host.bandwidth_bytes_per_s, way))
                )
                latency_ps += system.host.latency_ps
            elif stacks := stacks_at(end, system):
                far = list(self._far_hops(stacks, clusters))
                booked = stacks if self._stacks_apart else stacks[:1]
                hops += [*(Hop(self._stack(stack), 1, len(stacks)) for stack in booked), *far]
                latency_ps += system.hbm.latency_ps + system.hbm.far_latency_ps * bool(far)
        route = Route(hops, latency_ps)
        route.outer_latency_ps, route.to_host = latency_ps - inner_ps, HOST_PLACE in ends
        return route

    def _tile_hops(self, mover: int, source: int, target: int) -> Iterator[Hop]:
        noc = self._system.noc
        other = target if source == mover else source
        yield Hop(self._sram(mover), reshaped=True)
        yield Hop(self._sram(other))
        if unit_at(other, self._system.chip)[0] == Level.CLUSTER:
            yield Hop(
                self._clocked("cluster network", other, noc.cluster_bandwidth_bytes_per_cycle)
            )
        elif other != mover:
            way = " up" if target > source else " down"
            yield Hop(self._clocked("tile mesh", source, noc.mesh_bandwidth_bytes_per_cycle, way))

    def _far_hops(self, stacks: range, clusters: list[int]) -> Iterator[Hop]:
        """Each cluster's way to the part of `stacks` that lies outside its own region."""
        hbm, layout = self._system.hbm, self._system.chip
        for place in clusters:
            region = (cluster_at(place, layout) or 0) * hbm.regions // layout.clusters
            if far := sum(stack * hbm.regions // hbm.stacks != region for stack in stacks):
                path = self._resource("far HBM path", place, hbm.far_bandwidth_bytes_per_s)
                yield Hop(path, far, len(stacks))

    def _stack(self, stack: int) -> Resource:
        hbm = self._system.hbm
        sustained = hbm.bandwidth_bytes_per_s * hbm.efficiency_ppm * self._system.clock.memory_ppm
        rate = max(sustained // _PPM**2 // hbm.stacks, 1)
        resource = self._resource("HBM", 0, rate, f" stack {stack}")
        if not self._stacks_apart:
            self.resources[resource.name] = Metered(resource, "HBM", 0, hbm.stacks)
        return resource

    def _sram(self, place: int) -> Resource:
        level, _ = unit_at(place, self._system.chip)
        sram = self._system.tile if level == Level.TILE else self._system.cluster
        return self._clocked(level.memory_name, place, sram.sram_bandwidth_bytes_per_cycle)

    def _cluster_place(self, cluster: int) -> int:
        return high(place_of(Level.CLUSTER, cluster, self._system.chip))

    def _clocked(self, kind: str, place: int, bytes_per_cycle: int, which: str = "") -> Resource:
        return self._resource(
            kind, place, bytes_per_cycle * clock_hz_at(place, self._system), which
        )

    def _resource(self, kind: str, place: int, bytes_per_s: int, which: str = "") -> Resource:
        level, unit = unit_at(place, self._system.chip)
        name = kind + which + f" of {level.unit_name(unit, self._system.chip)}" * (place > 0)
        if name not in self.resources:
            self.resources[name] = Metered(Resource(name, bytes_per_s), kind, place)
            self.resources[name].resource.outer = kind in ("HBM", "far HBM path", "host link")
        return self.resources[name].resource
