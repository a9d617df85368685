"""Scale a matrix on every tile at once. Rings double-buffer it, and all waits are inferred."""

import numpy as np

import maiaray
from maiaray.lang import Kernel, bf16, ceil_div

ROWS, COLUMNS, FACTOR = 4099, 1024, 0.5
TILE_ROWS = 16
SOURCE = np.random.default_rng(0).integers(-100, 100, (ROWS, COLUMNS))


def build(system: str | maiaray.System = "maia200") -> Kernel:
    kernel = Kernel(system, name="scale rows")
    cluster, tile = kernel.cluster, kernel.tile
    source = kernel.input("source", SOURCE, bf16)
    target = kernel.output("target", SOURCE.shape, bf16)
    kernel.expect(target, SOURCE * FACTOR, rtol=0, atol=0)

    cluster_rows = TILE_ROWS * tile.count
    staging = cluster.ring((cluster_rows, COLUMNS), bf16, depth=3)
    holding = tile.ring((TILE_ROWS, COLUMNS), bf16, depth=2)
    mine = slice(tile.index * TILE_ROWS, (tile.index + 1) * TILE_ROWS)

    for turn in kernel.loop(ceil_div(ROWS, cluster_rows * cluster.count)):
        first = (turn * cluster.count + cluster.index) * cluster_rows
        ours = slice(first, first + cluster_rows)  # Short or empty at the end of the matrix.
        staged = staging.next(source[ours].shape)
        held = holding.next(staged[mine].shape)

        cluster.dma[0].copy(source[ours], staged)
        tile.dma[0].copy(staged[mine], held)
        tile.vector.run(lambda x: x * FACTOR, held, held)
        tile.dma[1].copy(held, staged[mine])
        cluster.dma[1].copy(staged, target[ours])
    return kernel


if __name__ == "__main__":
    result = maiaray.run(build())
    correct = np.array_equal(result.outputs["target"], SOURCE * FACTOR)
    print(f"correct: {correct}, modelled time: {result.time_s * 1e6:.1f} us")
