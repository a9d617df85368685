"""Sum the square roots of blocks on one tile. Semaphores hand two buffers back and forth.

    DMA      waits for `free`, fills a buffer, signals `loaded`
    vector   waits for `loaded`, adds its roots to the total, signals `free`

Nothing is inferred for manual buffers. Leave out any one wait, and the sum is wrong.
"""

import numpy as np

import maiaray
from maiaray.lang import Kernel, fp32

BLOCKS, LENGTH = 64, 4096
SOURCE = np.random.default_rng(0).integers(0, 100, (BLOCKS, LENGTH))


def build(system: str | maiaray.System = "maia200") -> Kernel:
    kernel = Kernel(system, name="double buffer")
    cluster, tile = kernel.cluster, kernel.tile
    source = kernel.input("source", SOURCE, fp32, manual=True)
    target = kernel.output("target", LENGTH, fp32, manual=True)
    kernel.expect(target, np.sqrt(SOURCE).sum(0), rtol=1e-5, atol=0)

    staged = cluster.buffer((BLOCKS, LENGTH), fp32, manual=True)
    buffers = tile.buffer((2, LENGTH), fp32, manual=True)
    total = tile.buffer(LENGTH, fp32, manual=True)
    arrived, returned = cluster.semaphore("arrived"), cluster.semaphore("returned")
    free = tile.semaphore("free", initial=2)
    loaded, summed = tile.semaphore("loaded"), tile.semaphore("summed")

    def add_root(so_far, block):
        return so_far + block.sqrt()

    with kernel.when(cluster.index == 0):
        cluster.dma.copy(source, staged, signal=arrived)
        with kernel.when(tile.index == 0):
            tile.dma.sync(wait=arrived)
            tile.vector.run(lambda: 0, [], total)
            for block in kernel.loop(BLOCKS):
                buffer = buffers[block % 2]
                tile.dma.copy(staged[block], buffer, wait=free, signal=loaded)
                tile.vector.run(add_root, [total, buffer], total, wait=loaded, signal=free)
            tile.vector.sync(signal=summed)
            tile.dma.copy(total, staged[0], wait=summed, signal=returned)
        cluster.dma.copy(staged[0], target, wait=returned)
    return kernel


if __name__ == "__main__":
    result = maiaray.run(build())
    correct = np.allclose(result.outputs["target"], np.sqrt(SOURCE).sum(0))
    print(f"correct: {correct}, modelled time: {result.time_s * 1e6:.1f} us")
