"""A DMA refills a buffer that the vector processor may still be reading.

The sum comes out right, because each load here takes longer than the addition before it. That is
luck: `free` starts at 2, as if there were two buffers. The fix is `initial=1`.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Kernel, fp32

BLOCKS, LENGTH = 8, 4096


def build(system: str | System) -> Kernel:
    kernel = Kernel(system, name="race")
    cluster, tile = kernel.cluster, kernel.tile
    values = np.random.default_rng(0).integers(0, 100, (BLOCKS, LENGTH))
    source, target = kernel.input("source", values, fp32), kernel.output("target", LENGTH, fp32)
    kernel.expect(target, values.sum(0), rtol=0, atol=0)
    staged = cluster.buffer(LENGTH, fp32, "staged")
    held = tile.buffer(LENGTH, fp32, "held", manual=True)
    total = tile.buffer(LENGTH, fp32, "total")
    free, loaded = tile.semaphore("free", initial=2), tile.semaphore("loaded")

    with kernel.when(cluster.index == 0):
        tile.vector.run(lambda: 0, [], total)
        for block in kernel.loop(BLOCKS):
            cluster.dma.copy(source[block], staged)
            tile.dma.copy(staged, held, wait=free, signal=loaded)
            tile.vector.run(lambda a, b: a + b, [total, held], total, wait=loaded, signal=free)
        with kernel.when(tile.index == 0):
            tile.dma.copy(total, staged)
        cluster.dma.copy(staged, target)
    return kernel
