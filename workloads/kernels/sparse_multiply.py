"""`y = x @ weights.T` with 8:16 weights: a mask and 8 values in 18 bytes, where 16 take 32.

    HBM ---sparse---> cluster SRAM ---the tile's DMA expands---> tile SRAM ---dense---> tensor unit

So sparsity saves memory and traffic, and no arithmetic. Try `--arg kept=4`, or 16 for dense.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, bf16, ceil_div, fp32, sparse

TOKENS, INPUTS, OUTPUTS, BLOCK = 32, 1024, 4096, 32


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def pruned(values: np.ndarray, kept: int) -> np.ndarray:
    """Zeros in place of all but the `kept` largest of every 16."""
    groups = values.reshape(-1, 16)
    ranks = np.argsort(np.argsort(-abs(groups)))
    return (groups * (ranks < kept)).reshape(values.shape)


def build(system: str | System, kept: int = 8) -> Kernel:
    kernel = Kernel(system, name=f"{kept}:16 multiply")
    cluster, tile = kernel.cluster, kernel.tile
    stored, random = bf16 if kept == 16 else sparse(bf16, kept), np.random.default_rng(0)
    x_values = random.integers(-8, 8, (TOKENS, INPUTS)).astype(np.float32)
    weight_values = pruned(random.integers(-99, 99, (OUTPUTS, INPUTS)), kept).astype(np.float32)
    x, weights = kernel.input("x", x_values, bf16), kernel.input("weights", weight_values, stored)
    y = kernel.output("y", (TOKENS, OUTPUTS), fp32)
    kernel.expect(y, x_values @ weight_values.T, rtol=0, atol=0)

    staged_x, held_x = cluster.buffer(x.shape, bf16), tile.buffer(x.shape, bf16)
    cluster.dma.copy(x, staged_x)
    tile.dma.copy(staged_x, held_x)

    share, mine = BLOCK * tile.count, part(tile.index, BLOCK)
    staging, holding = cluster.ring((share, INPUTS), stored), tile.ring((BLOCK, INPUTS), bf16)
    leaving, summing = cluster.ring((TOKENS, share), fp32), tile.ring((TOKENS, BLOCK), fp32)

    for turn in kernel.loop(ceil_div(OUTPUTS, share * cluster.count)):
        ours = part(turn * cluster.count + cluster.index, share)
        staged, results = staging.next(weights[ours].shape), leaving.next(y[:, ours].shape)
        dense, sums = holding.next(staged[mine].shape), summing.next(results[:, mine].shape)

        cluster.dma[0].copy(weights[ours], staged)
        tile.dma[0].copy(staged[mine], dense)
        tile.tensor.multiply(held_x, dense, sums, transposed=True)
        tile.dma[1].copy(sums, results[:, mine])
        cluster.dma[1].copy(results, y[:, ours])
    return kernel
