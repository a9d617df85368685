"""Naming a cluster or tile other than the one that runs the instruction."""

from maiaray.emulator.isa.expr import Int
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Requirement
from maiaray.lang.argument_checks import refuse, require_within, whole
from maiaray.systems.schema import ChipLayout


def other_unit(
    layout: ChipLayout, level: Level, cluster: Int | None, tile: Int | None
) -> tuple[Int, Level, tuple[Requirement, ...]]:
    """A unit's number, the level that spans it and the reader, and the checks of its indices."""
    if level == Level.DEVICE or (tile is not None and level != Level.TILE):
        refuse(f"this belongs to the {level.name.lower()}, so there is no other of it there.")
    own_cluster = Level.CLUSTER.own_unit(layout)
    unit = own_cluster if cluster is None else whole(cluster)
    within = require_within((unit >= 0) * (unit < layout.clusters), "there is no cluster {}.", unit)
    if level == Level.TILE:
        per_cluster = layout.tiles_per_cluster
        own_tile = level.own_unit(layout) - own_cluster * per_cluster
        index = own_tile if tile is None else whole(tile)
        within += require_within(
            (index >= 0) * (index < per_cluster), "there is no tile {}.", index
        )
        unit = unit * per_cluster + index
    return unit, Level.CLUSTER if cluster is None else Level.DEVICE, within
