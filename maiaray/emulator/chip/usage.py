"""How busy a chip's parts have been, and the energy of the events that it counted."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.chip.meters import Meter
from maiaray.emulator.chip.places import clock_hz_at
from maiaray.systems.schema import System
from maiaray.systems.units import FJ_PER_J, PPM

ENERGY_PARTS = (
    *("arithmetic", "control", "tile_sram", "cluster_network", "cluster_sram"),
    *("global_network", "hbm", "host", "network", "static"),
)

_PARTS_BY_RESOURCE = {
    "tile SRAM": "tile_sram",
    "tile mesh": "cluster_network",
    "cluster network": "cluster_network",
    "cluster SRAM": "cluster_sram",
    "global network": "global_network",
    "far HBM path": "global_network",
    "HBM": "hbm",
    "host link": "host",
}


@dataclass
class Usage:
    """One chip's totals since the run began."""

    energy_j: dict[str, float] = field(default_factory=dict)
    """Without the static part, which depends on the run's length."""
    busy_s: dict[str, float] = field(default_factory=dict)
    """For each type of engine or resource, the busy time of its busiest instance."""
    multiply_adds: Counter[str] = field(default_factory=Counter)

    def spend(self, part: str, energy_fj: float) -> None:
        self.energy_j[part] = self.energy_j.get(part, 0.0) + energy_fj / FJ_PER_J

    def occupy(self, kind: str, busy_s: float) -> None:
        if busy_s:
            self.busy_s[kind] = max(self.busy_s.get(kind, 0.0), busy_s)


class UsageMeter:
    """Most chips of a large pod have counted alike, and are worked out once."""

    def __init__(self) -> None:
        self._insides: dict[object, Usage] = {}

    def measure(self, chip: Chip, links_bytes: Iterable[int], system: System) -> Usage:
        table = chip.route_table
        carried = frozenset(table.carried_bytes().items())
        key = id(system), bytes(chip.counters.meters()), table.stacks_apart, carried
        inside = self._insides.get(key) or self._insides.setdefault(key, _inside(chip, system))
        usage = Usage(dict(inside.energy_j), inside.busy_s, inside.multiply_adds)
        for size_bytes in links_bytes:
            usage.spend("network", size_bytes * system.energy.link_fj)
        return usage


def _inside(chip: Chip, system: System) -> Usage:
    usage, energy = Usage(), system.energy
    meters = np.asarray(chip.counters.meters()).reshape(-1, len(Meter))
    for place in np.flatnonzero(meters[:, Meter.ISSUES]).tolist():
        counts, scale = meters[place].tolist(), _voltage_squared(place, system)
        clock_hz = clock_hz_at(place, system)
        for dtype in ("bf16", "fp8", "fp6", "fp4"):
            if macs := counts[Meter[f"{dtype.upper()}_MACS"]]:
                usage.multiply_adds[dtype] += macs
                usage.spend("arithmetic", macs * getattr(energy, f"mac_{dtype}_fj") * scale)
        usage.spend("arithmetic", counts[Meter.VECTOR_SLOTS] * energy.vector_slot_fj * scale)
        usage.spend("tile_sram", counts[Meter.OPERAND_BYTES] * energy.tile_sram_fj * scale)
        usage.spend("control", counts[Meter.ISSUES] * energy.instruction_fj * scale)
        usage.occupy("tensor unit", counts[Meter.TENSOR_CYCLES] / clock_hz)
        usage.occupy("vector processor", counts[Meter.VECTOR_CYCLES] / clock_hz)
        issuing_s = counts[Meter.ISSUES] * system.control.issue_cycles / clock_hz
        usage.occupy("control processor", issuing_s)
    route_table = chip.route_table
    for spec, size_bytes in sorted(route_table.carried_bytes().items(), key=lambda e: e[0].name):
        kind, place = spec.kind, spec.place
        usage.occupy(kind, size_bytes / spec.bytes_per_s)
        stands_for_all = kind == "HBM" and not route_table.stacks_apart
        carried_bytes = size_bytes * (system.hbm.stacks if stands_for_all else 1)
        if part := _PARTS_BY_RESOURCE.get(kind):
            scale = 1.0 if part == "global_network" else _voltage_squared(place, system)
            usage.spend(part, carried_bytes * getattr(energy, f"{part}_fj") * scale)
    return usage


def _voltage_squared(place: int, system: System) -> float:
    """Dynamic energy against nominal. Only the clusters' voltage follows their clock."""
    if place == 0:
        return 1.0
    floor = system.power.voltage_floor_ppm / PPM
    return (floor + (1 - floor) * clock_hz_at(place, system) / system.power.nominal_clock_hz) ** 2
