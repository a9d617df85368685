"""`y = x @ weights.T` in MXFP4: 17 bytes for 32 numbers, where BF16 takes 64.

    x         BF16 in HBM  -> cluster SRAM -> the tile's DMA converts it, once -> tensor unit
    weights   MXFP4 in HBM -> cluster SRAM -> tile SRAM, a block for each tile -> tensor unit

The scales of MX blocks run along the summed axis, so the weights have a row for each output.
Try `--arg dtype=bf16`, `mxfp6` or `mxfp8`.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, bf16, ceil_div, format_named, fp32

TOKENS, INPUTS, OUTPUTS, BLOCK = 64, 1024, 4096, 32


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def build(system: str | System, dtype: str = "mxfp4") -> Kernel:
    kernel = Kernel(system, name=f"{dtype} multiply")
    cluster, tile = kernel.cluster, kernel.tile
    narrow, random = format_named(dtype), np.random.default_rng(0)
    x_values = bf16.rounded(random.standard_normal((TOKENS, INPUTS), np.float32))
    weight_values = random.standard_normal((OUTPUTS, INPUTS), np.float32)
    x, weights = kernel.input("x", x_values, bf16), kernel.input("weights", weight_values, narrow)
    y = kernel.output("y", (TOKENS, OUTPUTS), fp32)
    kernel.expect(y, narrow.rounded(x_values) @ narrow.rounded(weight_values).T, atol=1e-3)

    staged_x, held_x = cluster.buffer(x.shape, bf16), tile.buffer(x.shape, narrow)
    cluster.dma.copy(x, staged_x)
    tile.dma.copy(staged_x, held_x)

    share, mine = BLOCK * tile.count, part(tile.index, BLOCK)
    staging, holding = cluster.ring((share, INPUTS), narrow), tile.ring((BLOCK, INPUTS), narrow)
    leaving, summing = cluster.ring((TOKENS, share), fp32), tile.ring((TOKENS, BLOCK), fp32)

    for turn in kernel.loop(ceil_div(OUTPUTS, share * cluster.count)):
        ours = part(turn * cluster.count + cluster.index, share)
        staged, results = staging.next(weights[ours].shape), leaving.next(y[:, ours].shape)
        held, sums = holding.next(staged[mine].shape), summing.next(results[:, mine].shape)

        cluster.dma[0].copy(weights[ours], staged)
        tile.dma[0].copy(staged[mine], held)
        tile.tensor.multiply(held_x, held, sums, transposed=True)
        tile.dma[1].copy(sums, results[:, mine])
        cluster.dma[1].copy(results, y[:, ours])
    return kernel
