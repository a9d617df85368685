"""The BF16 multiply that docs/guides/tutorial.md arrives at.

A cluster makes a column of blocks of C, one block in each tile. At each step along the summed axis
it stages a block of A for each tile, and one block of B that all of them read.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, Tensor, bf16, ceil_div, fp32

SMALL, LARGE = (2560, 2048, 1024), (10240, 8192, 8192)


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def matrices(kernel: Kernel, large: bool) -> tuple[Tensor, Tensor, Tensor]:
    """A, B and C in HBM. The large ones are for timing, and hold no numbers."""
    m, n, k = LARGE if large else SMALL
    c = kernel.output("C", (m, n), bf16)
    if large:
        a = kernel.device.buffer((m, k), bf16, "A", persistent=True)
        b = kernel.device.buffer((k, n), bf16, "B", persistent=True)
        return a, b, c
    random = np.random.default_rng(0)
    a, b = (random.integers(-8, 8, shape).astype(np.float32) for shape in [(m, k), (k, n)])
    kernel.expect(c, bf16.rounded(a @ b), rtol=0, atol=0)
    return kernel.input("A", a, bf16), kernel.input("B", b, bf16), c


def build(
    system: str | System,
    large: bool = False,
    height: int = 256,
    width: int = 256,
    step: int = 512,
    operand_depth: int = 2,
    result_depth: int = 2,
) -> Kernel:
    kernel = Kernel(system, name="multiply")
    cluster, tile = kernel.cluster, kernel.tile
    a, b, c = matrices(kernel, large)
    share, mine = height * tile.count, part(tile.index, height)

    a_staging = cluster.ring((share, step), bf16, "staged A", depth=operand_depth)
    b_staging = cluster.ring((step, width), bf16, "staged B", depth=operand_depth)
    c_staging = cluster.ring((share, width), bf16, "staged C", depth=result_depth)
    a_holding = tile.ring((height, step), bf16, "held A", depth=operand_depth)
    b_holding = tile.ring((step, width), bf16, "held B", depth=operand_depth)
    summing = tile.ring((height, width), fp32, "sums", depth=result_depth)

    for i in kernel.loop(ceil_div(c.shape[0], share)):
        for j in kernel.loop(ceil_div(c.shape[1], width * cluster.count)):
            rows, columns = part(i, share), part(j * cluster.count + cluster.index, width)
            staged_c = c_staging.next(c[rows, columns].shape)
            sums = summing.next(staged_c[mine].shape)
            for k in kernel.loop(ceil_div(a.shape[1], step)):
                our_a, our_b = a[rows, part(k, step)], b[part(k, step), columns]
                staged_a, staged_b = a_staging.next(our_a.shape), b_staging.next(our_b.shape)
                held_a, held_b = a_holding.next(staged_a[mine].shape), b_holding.next(our_b.shape)
                cluster.dma[0].copy(our_a, staged_a)
                cluster.dma[0].copy(our_b, staged_b)
                tile.dma[0].copy(staged_a[mine], held_a)
                tile.dma[0].copy(staged_b, held_b)
                tile.tensor.multiply(held_a, held_b, sums, accumulate=k > 0)
            tile.dma[1].copy(sums, staged_c[mine])
            cluster.dma[1].copy(staged_c, c[rows, columns])
    return kernel


TUNED = {
    "height": (64, 128, 256, 512),
    "width": (64, 128, 256, 512),
    "step": (128, 256, 512, 1024),
    "operand_depth": (1, 2, 3),
    "result_depth": (1, 2),
}
TIMED = {"large": True}
