"""The chip's shared resources, and which of them a move crosses."""

from collections.abc import Iterator
from functools import cache, lru_cache

from maiaray.emulator.chip.places import (
    EVERY_CLUSTER_PLACE,
    HOST_PLACE,
    clock_hz_at,
    cluster_at,
    place_of,
    stacks_at,
    unit_at,
)
from maiaray.emulator.isa.expr import high
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.sim.clock import duration_ps
from maiaray.emulator.sim.path_specs import Leg, Path, ResourceSpec
from maiaray.systems.schema import System
from maiaray.systems.units import PPM


class Interconnect:
    """Chips of the same system share one."""

    def __init__(self, system: System) -> None:
        self.system = system
        self.path = cache(self._build)
        self._specs: dict[str, ResourceSpec] = {}
        hbm = system.hbm
        sustained = hbm.bandwidth_bytes_per_s * hbm.efficiency_ppm * system.clock.memory_ppm
        rate = max(sustained // PPM**2 // hbm.stacks, 1)
        self.stacks = [self._spec("HBM", 0, rate, f" stack {n}") for n in range(hbm.stacks)]

    def _build(self, mover: int, lane: int, source: int, target: int, stacks_apart: bool) -> Path:
        system = self.system
        level, _ = unit_at(mover, system.chip)
        engine = (system.device, system.cluster, system.tile)[level]
        latency_ps = duration_ps(engine.dma_latency_cycles, clock_hz_at(mover, system))
        legs = []
        if lane >= 0:
            kind, rate = f"{level.name.lower()} DMA", engine.dma_bandwidth_bytes_per_cycle
            legs.append(Leg(self._clocked(kind, mover, rate, f" {lane}")))
        if level == Level.TILE:
            return Path([*legs, *self._tile_legs(mover, source, target)], latency_ps)
        ends = [source, target]
        if target == EVERY_CLUSTER_PLACE:
            layout = system.chip
            ends[1:] = [high(place_of(Level.CLUSTER, n, layout)) for n in range(layout.clusters)]
        clusters = [end for end in ends if end > 0]
        legs += [Leg(self._sram(end)) for end in clusters]
        if not source == target == mover:
            rate = system.noc.port_bandwidth_bytes_per_cycle * system.clock.network_hz
            legs += [Leg(self._spec("cluster port", end, rate)) for end in clusters]
            legs.append(
                Leg(self._clocked("global network", 0, system.noc.global_bandwidth_bytes_per_cycle))
            )
        inner_ps = latency_ps
        for end, way in ((source, " to the chip"), (target, " from the chip")):
            if end == HOST_PLACE:
                legs.append(Leg(self._spec("host link", 0, system.host.bandwidth_bytes_per_s, way)))
                latency_ps += system.host.latency_ps
            elif stacks := stacks_at(end, system):
                far = list(self._far_legs(stacks, clusters))
                booked = stacks if stacks_apart else stacks[:1]
                legs += [*(Leg(self.stacks[stack], 1, len(stacks)) for stack in booked), *far]
                latency_ps += system.hbm.latency_ps + system.hbm.far_latency_ps * bool(far)
        return Path(legs, latency_ps, latency_ps - inner_ps, HOST_PLACE in ends)

    def _tile_legs(self, mover: int, source: int, target: int) -> Iterator[Leg]:
        noc = self.system.noc
        other = target if source == mover else source
        yield Leg(self._sram(mover), reshaped=True)
        yield Leg(self._sram(other))
        if unit_at(other, self.system.chip)[0] == Level.CLUSTER:
            yield Leg(
                self._clocked("cluster network", other, noc.cluster_bandwidth_bytes_per_cycle)
            )
        elif other != mover:
            way = " up" if target > source else " down"
            yield Leg(self._clocked("tile mesh", source, noc.mesh_bandwidth_bytes_per_cycle, way))

    def _far_legs(self, stacks: range, clusters: list[int]) -> Iterator[Leg]:
        """Each cluster's way to the part of `stacks` that lies outside its own region."""
        hbm, layout = self.system.hbm, self.system.chip
        for place in clusters:
            region = (cluster_at(place, layout) or 0) * hbm.regions // layout.clusters
            if far := sum(stack * hbm.regions // hbm.stacks != region for stack in stacks):
                path = self._spec("far HBM path", place, hbm.far_bandwidth_bytes_per_s)
                yield Leg(path, far, len(stacks))

    def _sram(self, place: int) -> ResourceSpec:
        level, _ = unit_at(place, self.system.chip)
        sram = self.system.tile if level == Level.TILE else self.system.cluster
        return self._clocked(level.memory_name, place, sram.sram_bandwidth_bytes_per_cycle)

    def _clocked(
        self, kind: str, place: int, bytes_per_cycle: int, which: str = ""
    ) -> ResourceSpec:
        return self._spec(kind, place, bytes_per_cycle * clock_hz_at(place, self.system), which)

    def _spec(self, kind: str, place: int, bytes_per_s: int, which: str = "") -> ResourceSpec:
        level, unit = unit_at(place, self.system.chip)
        name = kind + which + f" of {level.unit_name(unit, self.system.chip)}" * (place > 0)
        if name not in self._specs:
            outer = kind in ("HBM", "far HBM path", "host link")
            self._specs[name] = ResourceSpec(name, bytes_per_s, kind, place, outer)
        return self._specs[name]


interconnect_of = lru_cache(4)(Interconnect)
"""The cost profiler starts hundreds of runs on one system."""
