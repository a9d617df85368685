"""A gated layer that mixes the three levels of the language.

Operators do the multiplies and the norm. The gate between them is written by hand: rings stage the
rows, and explicit semaphores order the work inside each tile.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, Tensor, bf16, ceil_div, fp32
from maiaray.operators import Operators

WIDTH, BLOCK = 256, 4


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def gate(kernel: Kernel, both: Tensor, gated: Tensor) -> None:
    """`gated = max(both[:, 0], 0) * both[:, 1]`."""
    cluster, tile = kernel.cluster, kernel.tile
    share, mine = BLOCK * tile.count, part(tile.index, BLOCK)
    arriving, leaving = cluster.ring((share, 2, WIDTH), fp32), cluster.ring((share, WIDTH), bf16)
    held = tile.buffer((BLOCK, 2, WIDTH), fp32, "held", manual=True)
    free, loaded, done = tile.semaphore(initial=1), tile.semaphore(), tile.semaphore()

    for turn in kernel.loop(ceil_div(both.shape[0], share * cluster.count)):
        ours = part(turn * cluster.count + cluster.index, share)
        staged, results = arriving.next(both[ours].shape), leaving.next(gated[ours].shape)
        rows = held[: staged[mine].shape[0]]
        halves = [rows[:, 0], rows[:, 1]]

        cluster.dma[0].copy(both[ours], staged)
        tile.dma[0].copy(staged[mine], rows, wait=free, signal=loaded)
        tile.vector.run(lambda a, b: a.maximum(0) * b, halves, halves[0], wait=loaded, signal=done)
        tile.dma[1].copy(halves[0], results[mine], wait=done, signal=free)
        cluster.dma[1].copy(results, gated[ours])


def build(system: str | System, tokens: int = 500) -> Kernel:
    kernel = Kernel(system, name="mixed levels")
    ops = Operators(kernel, sram=0.75)  # The rest is for the gate.
    random = np.random.default_rng(0)
    x, up, down = (
        bf16.rounded(random.standard_normal((rows, WIDTH))) for rows in (tokens, 2 * WIDTH, WIDTH)
    )
    y = kernel.output("y", (tokens, WIDTH), fp32)

    both = ops.linear(kernel.input("x", x, bf16), kernel.input("up", up, bf16), dtype=fp32)
    gated = kernel.device.buffer((tokens, WIDTH), bf16, "gated")
    with kernel.operation("gate"):
        gate(kernel, both.reshape(tokens, 2, WIDTH), gated)
    ops.rms_norm(ops.linear(gated, kernel.input("down", down, bf16), dtype=fp32), out=y)

    first, second = np.split(x @ up.T, 2, axis=1)
    expected = bf16.rounded(np.maximum(first, 0) * second) @ down.T
    kernel.expect(y, expected / np.sqrt((expected**2).mean(1, keepdims=True)))
    return kernel
