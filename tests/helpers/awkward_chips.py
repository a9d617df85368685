"""Chips on which the shipped kernels have to cut their work finely or unevenly."""

from functools import cache
from typing import Any

import numpy as np

import maiaray
from maiaray.kernels.workspace import Workspace

TINY = {"tile.sram_capacity": "24KiB", "cluster.sram_capacity": "256KiB"}
CHIPS: dict[str, dict[str, Any]] = {
    "maia200": {},
    "tiny SRAM": TINY,
    "tiny cluster SRAM": {"cluster.sram_capacity": "256KiB", "chip.clusters": 2},
    "3 of 7": TINY | {"chip.clusters": 3, "chip.tiles_per_cluster": 7},
    "1 of 1": TINY | {"chip.clusters": 1, "chip.tiles_per_cluster": 1},
    "separate kernels": TINY
    | {"chip.clusters": 2, "chip.tiles_per_cluster": 3, "software.kernel_launch": "1us"},
    "one DMA engine": TINY
    | {"chip.clusters": 2, "chip.tiles_per_cluster": 2}
    | {"tile.dma_engines": 1, "cluster.dma_engines": 1, "control.queue_depth": 2},
}


@cache
def system_of(chip: str) -> maiaray.System:
    return maiaray.load_system("maia200", CHIPS[chip])


def outputs(space: Workspace, **arguments: int) -> dict[str, np.ndarray]:
    result = maiaray.run(space.kernel, arguments, detail="summary")
    assert not [each for each in result.findings if each.kind == "race"]
    return result.outputs
