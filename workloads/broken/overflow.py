"""Three rings that do not fit in a tile's SRAM together.

The fix is smaller blocks: `SIDE = 128`.
"""

from maiaray import System
from maiaray.lang import Kernel, bf16, fp32

STEPS, SIDE = 2, 1024


def build(system: str | System) -> Kernel:
    kernel = Kernel(system, name="overflow")
    tile = kernel.tile
    lefts = tile.ring((SIDE, SIDE // 2), bf16, "lefts")
    rights = tile.ring((SIDE // 2, SIDE // 2), bf16, "rights")
    products = tile.ring((SIDE, SIDE // 2), fp32, "products")

    for _ in kernel.loop(STEPS):
        left, right = lefts.next(), rights.next()
        tile.vector.run(lambda: 1, [], left)
        tile.vector.run(lambda: 2, [], right)
        tile.tensor.multiply(left, right, products.next())
    return kernel
