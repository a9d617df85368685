"""Causal attention whose scores never leave the tile.

A cluster takes a head and each tile a block of its queries. Keys and values stream past them:

    tensor unit        scores = q @ k.T                          update = weights @ v
    vector processor                     weights = exp(scores - top)                  rescale, add

Each query keeps its `top` score, and the `total` and the weighted `sums` under that top.
"""

import numpy as np

from maiaray import System
from maiaray.lang import Int, Kernel, bf16, ceil_div, fp32, minimum

WIDTH, QUERIES, KEYS = 128, 64, 256


def part(index: Int, length: int) -> slice:
    return slice(index * length, (index + 1) * length)


def reference(q: np.ndarray, k: np.ndarray, v: np.ndarray) -> np.ndarray:
    scores = np.where(np.tri(q.shape[1]), q @ k.swapaxes(1, 2) * WIDTH**-0.5, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


def softmax_step(lead: Int):
    """For a block whose first query is `lead` places after its first key."""

    def step(scores, top, total):
        visible = scores.positions(1) <= scores.positions(0) + lead
        scores = visible.choose(scores * WIDTH**-0.5, -np.inf)
        new_top = top.maximum(scores.max())
        weights, decay = (scores - new_top).exp(), (top - new_top).exp()
        return weights, decay, new_top, total * decay + weights.sum()

    return step


def build(system: str | System, heads: int = 4, tokens: int = 1000) -> Kernel:
    kernel = Kernel(system, name="flash attention")
    cluster, tile = kernel.cluster, kernel.tile
    values = bf16.rounded(np.random.default_rng(0).standard_normal((3, heads, tokens, WIDTH)))
    q, k, v = (kernel.input(name, each, bf16) for name, each in zip("qkv", values, strict=True))
    out = kernel.output("out", q.shape, bf16)
    kernel.expect(out, reference(*values), rtol=0.01, atol=0.005)

    share, mine = QUERIES * tile.count, part(tile.index, QUERIES)
    query_staging, query_holding = (
        cluster.ring((share, WIDTH), bf16),
        tile.ring((QUERIES, WIDTH), bf16),
    )
    pair_staging, pair_holding = (unit.ring((2, KEYS, WIDTH), bf16) for unit in (cluster, tile))
    scoring, weighting = tile.ring((QUERIES, KEYS), fp32), tile.ring((QUERIES, KEYS), bf16)
    updating, summing = tile.ring((QUERIES, WIDTH), fp32), tile.ring((QUERIES, WIDTH), fp32)
    statistics = tile.buffer((3, QUERIES, 1), fp32)

    for turn in kernel.loop(ceil_div(heads - cluster.index, cluster.count)):
        head = turn * cluster.count + cluster.index
        for block in kernel.loop(ceil_div(tokens, share)):
            ours = part(block, share)
            staged = query_staging.next(q[head, ours].shape)
            queries = query_holding.next(staged[mine].shape)
            rows, sums = queries.shape[0], summing.next(queries.shape)
            top, total, decay = (statistics[each, :rows] for each in range(3))
            cluster.dma[0].copy(q[head, ours], staged)
            tile.dma[0].copy(staged[mine], queries)
            tile.vector.run(lambda: (-np.inf, 0, 0), [], [top, total, sums])

            for step in kernel.loop(ceil_div(minimum(ours.stop, tokens), KEYS)):
                seen = part(step, KEYS)
                keys = k[head, seen].shape[0]
                staged_pair, pair = (
                    each.next((2, keys, WIDTH)) for each in (pair_staging, pair_holding)
                )
                scores, weights = scoring.next((rows, keys)), weighting.next((rows, keys))
                update = updating.next(sums.shape)

                cluster.dma[0].copy(k[head, seen], staged_pair[0])
                cluster.dma[0].copy(v[head, seen], staged_pair[1])
                tile.dma[0].copy(staged_pair, pair)
                tile.tensor.multiply(queries, pair[0], scores, transposed=True)
                softmax = softmax_step(ours.start + mine.start - seen.start)
                tile.vector.run(softmax, [scores, top, total], [weights, decay, top, total])
                tile.tensor.multiply(weights, pair[1], update)
                tile.vector.run(lambda s, d, u: s * d + u, [sums, decay, update], sums)

            tile.vector.run(lambda s, t: s / t, [sums, total], sums)
            tile.dma[1].copy(sums, staged[mine])
            cluster.dma[1].copy(staged, out[head, ours])
    return kernel
