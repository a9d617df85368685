"""Two chips each multiply their rows by the same weights, and send the product to the other.

    tensor units   multiply 0   multiply 1   multiply 2
    network                     send 0       send 1       send 2

A block leaves straight from its cluster's SRAM. With `--arg depth=1` there is one slot for it, so
the stores wait for the sends.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, bf16, ceil_div

ROWS, INPUTS, OUTPUTS, BLOCK = 8192, 1024, 256, 32


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def build(system: str | System, depth: int = 3) -> Kernel:
    kernel = Kernel(system, chips=2, name="multiply and send")
    cluster, tile, network = kernel.cluster, kernel.tile, kernel.device.network
    random = np.random.default_rng(0)
    x_values = random.integers(-8, 8, (2, ROWS, INPUTS), np.int8).astype(np.float32)
    weight_values = random.integers(-8, 8, (INPUTS, OUTPUTS)).astype(np.float32)
    x = kernel.input("x", x_values, bf16, per_chip=True)
    weights = kernel.input("weights", weight_values, bf16)
    theirs = kernel.output("theirs", (ROWS, OUTPUTS), bf16)
    kernel.expect(theirs, bf16.rounded(x_values[::-1] @ weight_values), rtol=0, atol=0)

    staged_weights, held_weights = (unit.buffer(weights.shape, bf16) for unit in (cluster, tile))
    cluster.dma.copy(weights, staged_weights)
    tile.dma.copy(staged_weights, held_weights)

    share, mine, peer = BLOCK * tile.count, part(tile.index, BLOCK), 1 - kernel.rank
    staging, holding = cluster.ring((share, INPUTS), bf16), tile.ring((BLOCK, INPUTS), bf16)
    leaving = cluster.ring((share, OUTPUTS), bf16, depth=depth)
    summing = tile.ring((BLOCK, OUTPUTS), bf16, depth=depth)

    for turn in kernel.loop(ceil_div(ROWS, share * cluster.count)):
        ours = part(turn * cluster.count + cluster.index, share)
        staged, results = staging.next(x[ours].shape), leaving.next()
        held = holding.next(staged[mine].shape)
        sums = summing.next((held.shape[0], OUTPUTS))

        cluster.dma.copy(x[ours], staged)
        tile.dma[0].copy(staged[mine], held)
        tile.tensor.multiply(held, held_weights, sums)
        tile.dma[1].copy(sums, results[: staged.shape[0]][mine])
        for each in kernel.loop(cluster.count):
            arriving = theirs[part(turn * cluster.count + each, share)]
            network.receive(arriving, peer)
            network.send(results[: arriving.shape[0]].at(cluster=each), peer)
    return kernel
