"""Places: small integers that name a unit, or the memory at one end of a move.

0 is the device, then come its clusters, then its tiles. Other ends are negative.
"""

from maiaray.emulator.isa.expr import Int, ceil_div, minimum
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Buffer, Operand
from maiaray.systems.schema import ChipLayout, System

NETWORK_PLACE, HOST_PLACE, EVERY_CLUSTER_PLACE = -2, -3, -4
_FIRST_HBM_PLACE = -5


def place_of(level: Level, unit: Int, layout: ChipLayout) -> Int:
    return (0, 1, 1 + layout.clusters)[level] + unit


def unit_at(place: int, layout: ChipLayout) -> tuple[Level, int]:
    if place > layout.clusters:
        return Level.TILE, place - 1 - layout.clusters
    return (Level.CLUSTER, place - 1) if place else (Level.DEVICE, 0)


def cluster_at(place: int, layout: ChipLayout) -> int | None:
    level, unit = unit_at(place, layout)
    return (None, unit, unit // layout.tiles_per_cluster)[level]


def clock_hz_at(place: int, system: System) -> int:
    cluster = cluster_at(place, system.chip)
    return system.clock.network_hz if cluster is None else system.clock.cluster_hz(cluster)


def operand_place(operand: Operand, buffer: Buffer, system: System) -> Int:
    if buffer.host:
        return HOST_PLACE
    if buffer.level != Level.DEVICE:
        return place_of(buffer.level, operand.unit, system.chip)
    hbm = system.hbm
    stacks = buffer.stacks or range(hbm.stacks)
    first: Int = stacks.start
    last: Int = stacks[-1]
    if buffer.split:
        part_bytes = max(ceil_div(buffer.size_bytes, hbm.regions), 1)
        per_region = hbm.stacks // hbm.regions
        first = operand.offset_bytes // part_bytes * per_region
        end_bytes = operand.offset_bytes + operand.span_bytes
        last = minimum(ceil_div(end_bytes, part_bytes) * per_region, hbm.stacks) - 1
    return _FIRST_HBM_PLACE - first * hbm.stacks - last


def hbm_place(system: System) -> int:
    """The place of a buffer that is interleaved over all stacks."""
    return _FIRST_HBM_PLACE - (system.hbm.stacks - 1)


def stacks_at(place: int, system: System) -> range:
    """Empty if the place is not in HBM."""
    if place > _FIRST_HBM_PLACE:
        return range(0)
    first, last = divmod(_FIRST_HBM_PLACE - place, system.hbm.stacks)
    return range(first, last + 1)
