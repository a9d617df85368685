"""A DMA and a vector processor hand a buffer back and forth, but nobody has the first turn.

The fix is `initial=1` for `free`.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Kernel, fp32

BLOCKS, LENGTH = 4, 256


def build(system: str | System) -> Kernel:
    kernel = Kernel(system, name="deadlock")
    cluster, tile = kernel.cluster, kernel.tile
    source = kernel.input("source", np.ones((BLOCKS, LENGTH)), fp32)
    staged = cluster.buffer(source.shape, fp32, "staged")
    held = tile.buffer(LENGTH, fp32, "held", manual=True)
    free, loaded = tile.semaphore("free", initial=0), tile.semaphore("loaded")

    cluster.dma.copy(source, staged)
    for block in kernel.loop(BLOCKS):
        tile.dma.copy(staged[block], held, wait=free, signal=loaded)
        tile.vector.run(lambda x: x * 2, held, held, wait=loaded, signal=free)
    return kernel
