"""A multiply accumulates into sums that nothing has cleared.

The product comes out right, because emulated memory starts as zeros. A chip's holds whatever was
left there. The fix is `accumulate=step > 0`.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Kernel, bf16, fp32

STEPS, SIDE = 4, 32


def build(system: str | System) -> Kernel:
    kernel = Kernel(system, name="unwritten read")
    cluster, tile = kernel.cluster, kernel.tile
    values = np.random.default_rng(0).integers(-8, 8, (STEPS, SIDE, SIDE))
    source = kernel.input("source", values, bf16)
    target = kernel.output("target", (SIDE, SIDE), fp32)
    kernel.expect(target, (values @ values).sum(0), rtol=0, atol=0)
    staged, held = (unit.buffer(source.shape, bf16) for unit in (cluster, tile))
    sums, leaving = tile.buffer(target.shape, fp32, "sums"), cluster.buffer(target.shape, fp32)

    with kernel.when(cluster.index == 0):
        cluster.dma.copy(source, staged)
        with kernel.when(tile.index == 0):
            tile.dma.copy(staged, held)
            for step in kernel.loop(STEPS):
                tile.tensor.multiply(held[step], held[step], sums, accumulate=True)
            tile.dma.copy(sums, leaving)
        cluster.dma.copy(leaving, target)
    return kernel
