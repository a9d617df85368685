"""A chip of one tile with round numbers, on which a cycle is 1 ns, and its trace in ns."""

from collections.abc import Mapping
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

import maiaray
from maiaray.lang import Format, Kernel, Tensor, bf16, fp32
from tests.helpers.run_results import read_rows, run_clean

LAUNCH, HBM_LATENCY = 1000, 200
ISSUE, LOCAL_SIGNAL, REMOTE_SIGNAL = 2, 5, 40
TENSOR_STARTUP, VECTOR_STARTUP = 30, 20

ROUND = maiaray.load_system(
    "maia200",
    {
        "chip.clusters": 1,
        "chip.tiles_per_cluster": 1,
        "clock.compute": "1GHz",
        "clock.network": "1GHz",
        "control.launch": f"{LAUNCH}ns",
        "control.issue": f"{ISSUE} cycles",
        "control.local_signal": f"{LOCAL_SIGNAL} cycles",
        "control.remote_signal": f"{REMOTE_SIGNAL} cycles",
        "hbm.stacks": 4,
        "hbm.efficiency": "100%",
        "hbm.latency": f"{HBM_LATENCY}ns",
        "tile.dma_latency": "0 cycles",
        "cluster.dma_latency": "0 cycles",
        "device.dma_latency": "0 cycles",
        "tensor.startup": f"{TENSOR_STARTUP} cycles",
        "vector.startup": f"{VECTOR_STARTUP} cycles",
    },
)


class Ran(NamedTuple):
    issued: float
    start: float
    end: float
    took: float
    size_bytes: int
    opcode: str
    unit: int


def round_kernel(overrides: Mapping[str, Any] | None = None) -> Kernel:
    return Kernel(maiaray.load_system(ROUND, overrides) if overrides else ROUND)


def busy(kernel: Kernel, cycles: int, **conditions: Any) -> None:
    """Occupy every tensor unit for that long, with operands that nothing else uses."""
    tile = kernel.tile
    row = tile.buffer((1, (cycles - TENSOR_STARTUP) * kernel.system.tensor.depth_bf16), bf16)
    tile.tensor.multiply(row, row, tile.buffer((1, 1), fp32), transposed=True, **conditions)


def load_tile(kernel: Kernel, name: str, values: Any, dtype: Format) -> Tensor:
    """The input `name`, brought into the tile."""
    staged, held = (unit.buffer(np.shape(values), dtype) for unit in (kernel.cluster, kernel.tile))
    kernel.cluster.dma.copy(kernel.input(name, values, dtype), staged)
    kernel.tile.dma.copy(staged, held)
    return held


def store_tile(kernel: Kernel, held: Tensor) -> Tensor:
    """The output `out`, which gets the tile's bytes unchanged."""
    staged = kernel.cluster.buffer(held.shape, held.dtype)
    out = kernel.output("out", held.shape, held.dtype)
    kernel.tile.dma.copy(held, staged)
    kernel.cluster.dma.copy(staged, out)
    return out


def timeline(kernel: Kernel, **arguments: int) -> list[Ran]:
    """What a run without values did: by line of the program, then by unit, then by turn."""
    folder = run_clean(kernel, arguments, values=False, checks=False).run_dir
    rows = read_rows(folder, "instructions")
    return [
        Ran(
            *(row[key] / 1000 for key in ("issued_ps", "start_ps", "end_ps")),
            (row["end_ps"] - row["start_ps"]) / 1000,
            *(row[key] for key in ("size_bytes", "opcode", "unit")),
        )
        for row in sorted(rows, key=itemgetter("row", "unit", "instruction"))
    ]
