"""Send each token to one expert. The router's result steers the kernel as it runs.

    route      scores -> vector processor -> control buffers: `slots`, `counts`, `experts`
    dispatch   scatter each token to its slot in its expert's queue
    experts    clusters take the experts, busiest first. `experts` chooses which weights to move,
               and `counts` how often to loop. An expert without tokens moves nothing
    combine    gather each token's answer from its slot

Try `--arg favoured=1`, which sends every token to one expert.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, Tensor, bf16, ceil_div, fp32, int32

TOKENS, WIDTH, EXPERTS, BLOCK = 1024, 256, 8, 32


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def assign(scores):
    """From a row of scores for each expert: every token's slot, and the experts by their counts."""
    expert = scores.positions(0)
    chosen = expert == scores.argmax(0)
    slots = (chosen * (expert * TOKENS + chosen.cumsum() - 1)).sum(0)
    return slots.reshape(TOKENS), *chosen.sum().reshape(EXPERTS).top_k(EXPERTS)


def route(kernel: Kernel, x: Tensor, router: Tensor) -> list[Tensor]:
    """One tile scores all tokens, and its choices travel to control buffers in HBM."""
    cluster, tile = kernel.cluster, kernel.tile
    staged_x, held_x = (unit.buffer(x.shape, bf16) for unit in (cluster, tile))
    staged_router, held_router = (unit.buffer(router.shape, bf16) for unit in (cluster, tile))
    scores = tile.buffer((EXPERTS, TOKENS), fp32)
    held, staged, choices = (
        [unit.buffer(length, int32, control=True) for length in (TOKENS, EXPERTS, EXPERTS)]
        for unit in (tile, cluster, kernel.device)
    )
    with kernel.when(cluster.index == 0):
        cluster.dma.copy(x, staged_x)
        cluster.dma.copy(router, staged_router)
        with kernel.when(tile.index == 0):
            tile.dma.copy(staged_x, held_x)
            tile.dma.copy(staged_router, held_router)
            tile.tensor.multiply(held_router, held_x, scores, transposed=True)
            tile.vector.run(assign, scores, held)
            for source, target in zip(held, staged, strict=True):
                tile.dma.copy(source, target)
        for source, target in zip(staged, choices, strict=True):
            cluster.dma.copy(source, target)
    return choices


def run_experts(
    kernel: Kernel,
    weights: Tensor,
    experts: Tensor,
    counts: Tensor,
    queues: Tensor,
    answers: Tensor,
) -> None:
    cluster, tile = kernel.cluster, kernel.tile
    share, mine = BLOCK * tile.count, part(tile.index, BLOCK)
    weight_staging, weight_holding = (unit.ring((WIDTH, WIDTH), bf16) for unit in (cluster, tile))
    staging, holding = cluster.ring((share, WIDTH), bf16), tile.ring((BLOCK, WIDTH), bf16)
    summing = tile.ring((BLOCK, WIDTH), fp32)

    for turn in kernel.loop(ceil_div(EXPERTS - cluster.index, cluster.count)):
        place = turn * cluster.count + cluster.index
        expert = kernel.load(experts[place], 0, EXPERTS - 1)
        count = kernel.load(counts[place], 0, TOKENS)
        with kernel.when(count > 0):
            staged_weights, held_weights = weight_staging.next(), weight_holding.next()
            cluster.dma[0].copy(weights[expert], staged_weights)
            tile.dma[0].copy(staged_weights, held_weights)
            for block in kernel.loop(ceil_div(count, share)):
                source = queues[part(expert, TOKENS)][:count][part(block, share)]
                target = answers[part(expert, TOKENS)][:count][part(block, share)]
                staged = staging.next(source.shape)
                held, sums = holding.next(staged[mine].shape), summing.next(staged[mine].shape)

                cluster.dma[0].copy(source, staged)
                tile.dma[0].copy(staged[mine], held)
                tile.tensor.multiply(held, held_weights, sums)
                tile.dma[1].copy(sums, staged[mine])
                cluster.dma[1].copy(staged, target)


def build(system: str | System, favoured: int = EXPERTS) -> Kernel:
    """Only the first `favoured` experts get tokens. That changes the router, not the program."""
    kernel = Kernel(system, name="expert dispatch")
    device, random = kernel.device, np.random.default_rng(0)
    x_values = random.integers(-8, 9, (TOKENS, WIDTH)).astype(np.float32)
    weight_values = random.integers(-8, 9, (EXPERTS, WIDTH, WIDTH)).astype(np.float32)
    router_values = random.integers(-8, 9, (EXPERTS, WIDTH)).astype(np.float32)
    router_values[favoured:] = router_values[0]  # The first of equal scores wins.
    x, router = kernel.input("x", x_values, bf16), kernel.input("router", router_values, bf16)
    weights, y = kernel.input("weights", weight_values, bf16), kernel.output("y", x.shape, bf16)
    chosen = (x_values @ router_values.T).argmax(1)
    wanted = (x_values @ weight_values)[chosen, np.arange(TOKENS)]
    kernel.expect(y, bf16.rounded(wanted), rtol=0, atol=0)

    queues = device.buffer((EXPERTS * TOKENS, WIDTH), bf16, "queues")
    answers = device.buffer((EXPERTS * TOKENS, WIDTH), bf16, "answers")
    with kernel.operation("route"):
        slots, counts, experts = route(kernel, x, router)
    with kernel.operation("dispatch"):
        device.dma.scatter(x, slots, queues)
    with kernel.operation("experts"):
        run_experts(kernel, weights, experts, counts, queues, answers)
    with kernel.operation("combine"):
        device.dma.gather(answers, slots, y)
    return kernel
