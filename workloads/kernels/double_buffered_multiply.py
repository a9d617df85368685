"""Multiply on one tile, which loads the next operands while it works on these.

    depth 1    DMA      load 0              load 1              load 2
               tensor          multiply 0          multiply 1          multiply 2

    depth 2    DMA      load 0  load 1      load 2
               tensor           multiply 0  multiply 1  multiply 2

Only the depth of two rings differs. tutorial_multiply.py does the same on every tile.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, bf16, fp32

SIDE, STEP = 128, 256


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def build(system: str | System, steps: int = 32, depth: int = 2) -> Kernel:
    kernel = Kernel(system, name="double-buffered multiply")
    cluster, tile = kernel.cluster, kernel.tile
    random = np.random.default_rng(0)
    a_values = random.integers(-8, 8, (SIDE, steps * STEP)).astype(np.float32)
    b_values = random.integers(-8, 8, (steps * STEP, SIDE)).astype(np.float32)
    a, b = kernel.input("a", a_values, bf16), kernel.input("b", b_values, bf16)
    c = kernel.output("c", (SIDE, SIDE), fp32)
    kernel.expect(c, a_values @ b_values, rtol=0, atol=0)

    staged_a, staged_b = cluster.buffer(a.shape, bf16), cluster.buffer(b.shape, bf16)
    staged_c, sums = cluster.buffer(c.shape, fp32), tile.buffer(c.shape, fp32)
    lefts = tile.ring((SIDE, STEP), bf16, "lefts", depth=depth)
    rights = tile.ring((STEP, SIDE), bf16, "rights", depth=depth)

    with kernel.when(cluster.index == 0):
        cluster.dma.copy(a, staged_a)
        cluster.dma.copy(b, staged_b)
        with kernel.when(tile.index == 0):
            for step in kernel.loop(steps):
                left, right = lefts.next(), rights.next()
                tile.dma.copy(staged_a[:, part(step, STEP)], left)
                tile.dma.copy(staged_b[part(step, STEP)], right)
                tile.tensor.multiply(left, right, sums, accumulate=step > 0)
            tile.dma.copy(sums, staged_c)
        cluster.dma.copy(staged_c, c)
    return kernel
