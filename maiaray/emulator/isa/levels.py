"""The chip's levels (device, cluster, tile), and the registers that say where a unit is."""

from enum import IntEnum
from functools import cache

from maiaray.emulator.isa.expr import Int, variable
from maiaray.systems.schema import ChipLayout

RANK_REGISTER, CLUSTER_REGISTER, TILE_REGISTER, FIRST_FREE_REGISTER = range(4)


class Level(IntEnum):
    """The chip's hierarchy. Each level has a memory, a control processor and semaphores."""

    DEVICE = 0
    CLUSTER = 1
    TILE = 2

    def units(self, layout: ChipLayout) -> int:
        return (1, layout.clusters, layout.tiles)[self]

    def own_unit(self, layout: ChipLayout) -> Int:
        """The number, on the whole chip, of the unit of this level that holds the reader."""
        return _own_units(layout.clusters, layout.tiles_per_cluster)[self]

    def unit_name(self, unit: int, layout: ChipLayout) -> str:
        cluster, tile = divmod(unit, layout.tiles_per_cluster)
        return ("device", f"cluster {unit}", f"cluster {cluster}, tile {tile}")[self]

    @property
    def memory_name(self) -> str:
        return ("HBM", "cluster SRAM", "tile SRAM")[self]


def cluster_index(layout: ChipLayout) -> Int:
    return variable(CLUSTER_REGISTER, 0, layout.clusters - 1, Level.CLUSTER)


def tile_index(layout: ChipLayout) -> Int:
    return variable(TILE_REGISTER, 0, layout.tiles_per_cluster - 1, Level.TILE)


@cache
def _own_units(clusters: int, tiles_per_cluster: int) -> tuple[Int, ...]:
    layout = ChipLayout(clusters, tiles_per_cluster)
    cluster = cluster_index(layout)
    return 0, cluster, cluster * tiles_per_cluster + tile_index(layout)
