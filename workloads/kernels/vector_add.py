"""Add two vectors on every tile at once.

    HBM -> cluster SRAM -> tile SRAM -> vector processor -> tile SRAM -> cluster SRAM -> HBM

Loads use DMA 0 and stores DMA 1, so that a store which is waiting holds up no load.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, ceil_div, fp32


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def build(system: str | System, length: int = 1_000_003, block: int = 4096) -> Kernel:
    kernel = Kernel(system, name="vector add")
    cluster, tile = kernel.cluster, kernel.tile
    x_values, y_values = np.random.default_rng(0).standard_normal((2, length), np.float32)
    x, y = kernel.input("x", x_values, fp32), kernel.input("y", y_values, fp32)
    total = kernel.output("total", length, fp32)
    kernel.expect(total, x_values + y_values, rtol=0, atol=0)

    share = block * tile.count
    staging = cluster.ring((2, share), fp32, "staging", depth=3)
    holding = tile.ring((2, block), fp32, "holding", depth=2)
    mine = part(tile.index, block)

    for turn in kernel.loop(ceil_div(length, share * cluster.count)):
        ours = part(turn * cluster.count + cluster.index, share)  # Short or empty at the end.
        staged = staging.next((2, x[ours].size))
        held = holding.next(staged[:, mine].shape)

        cluster.dma[0].copy(x[ours], staged[0])
        cluster.dma[0].copy(y[ours], staged[1])
        tile.dma[0].copy(staged[:, mine], held)
        tile.vector.run(lambda a, b: a + b, [held[0], held[1]], held[0])
        tile.dma[1].copy(held[0], staged[0, mine])
        cluster.dma[1].copy(staged[0], total[ours])
    return kernel
