"""The chip's shared resources, and which of them a move crosses.

A place numbers a unit and its memory: 0 is the device with HBM, then come clusters, then tiles.
"""

from maiaray.isa.expr import Int
from maiaray.isa.program import Level
from maiaray.sim.bandwidth import Resource, Route
from maiaray.sim.clock import duration_ps
from maiaray.systems.schema import Layout, System

HBM_PLACE = 0
NETWORK_PLACE = -2
"""The far end of a send or a receive."""


def place_of(level: Level, unit: Int, layout: Layout) -> Int:
    return (0, 1, 1 + layout.clusters)[level] + unit


def unit_at(place: int, layout: Layout) -> tuple[Level, int]:
    if place > layout.clusters:
        return Level.TILE, place - 1 - layout.clusters
    return (Level.CLUSTER, place - 1) if place else (Level.DEVICE, 0)


class Interconnect:
    """Resources come into being when first used, so idle parts of a large pod cost nothing."""

    def __init__(self, system: System) -> None:
        self._system = system
        self._routes: dict[tuple[int, int, int, int], Route] = {}
        self.resources: dict[str, Resource] = {}

    def route(self, mover: int, lane: int, source: int, target: int) -> Route:
        """The route of a move by the engine `lane` of the unit at the place `mover`."""
        key = (mover, lane, source, target)
        if key not in self._routes:
            self._routes[key] = self._build(*key)
        return self._routes[key]

    def _build(self, mover: int, lane: int, source: int, target: int) -> Route:
        system, layout = self._system, self._system.chip
        ends = [unit_at(end, layout) for end in (source, target) if end != NETWORK_PLACE]
        level, unit = unit_at(mover, layout)
        crossed = [self._memory(*end) for end in ends]
        clusters = [index for end_level, index in ends if end_level == Level.CLUSTER]
        if level == Level.TILE:
            if clusters:
                rate = system.noc.cluster_bandwidth_bytes_per_cycle
                crossed.append(self._clocked(f"cluster {clusters[0]} network", rate))
        elif len(clusters) < 2 or clusters[0] != clusters[1]:
            rate = system.noc.port_bandwidth_bytes_per_cycle
            crossed += [self._clocked(f"cluster {index} port", rate) for index in clusters]
            rate = system.noc.global_bandwidth_bytes_per_cycle
            crossed.append(self._clocked("global network", rate))
        engine = system.tile if level == Level.TILE else system.cluster
        if level != Level.DEVICE:
            name = f"{level.unit_name(unit, layout)} DMA {lane}"
            crossed.append(self._clocked(name, engine.dma_bandwidth_bytes_per_cycle))
        latency_ps = duration_ps(engine.dma_latency_cycles, system.clock.compute_hz)
        return Route(
            crossed, latency_ps + system.hbm.latency_ps * (source, target).count(HBM_PLACE)
        )

    def _memory(self, level: Level, unit: int) -> Resource:
        system = self._system
        if level == Level.DEVICE:
            sustained = system.hbm.bandwidth_bytes_per_s * system.hbm.efficiency_ppm // 10**6
            return self._resource("HBM", max(sustained, 1))
        sram = system.tile if level == Level.TILE else system.cluster
        name = f"{level.unit_name(unit, system.chip)} SRAM"
        return self._clocked(name, sram.sram_bandwidth_bytes_per_cycle)

    def _clocked(self, name: str, bytes_per_cycle: int) -> Resource:
        return self._resource(name, bytes_per_cycle * self._system.clock.compute_hz)

    def _resource(self, name: str, bytes_per_s: int) -> Resource:
        if name not in self.resources:
            self.resources[name] = Resource(name, bytes_per_s)
        return self.resources[name]
