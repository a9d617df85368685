"""Prefill attention the textbook way: one tile takes a head's whole square of scores."""

from maiaray.extending import PrefillAttention
from maiaray.lang import bf16, ceil_div, fp32, high

MOST_TOKENS = 160


def prefill_attention(call: PrefillAttention):
    kernel, cluster, tile = call.kernel, call.kernel.cluster, call.kernel.tile
    (tokens, heads, width), (_, size, kv_heads, _, _) = call.queries.shape, call.cache.shape
    if high(call.pages.shape[0]) * size > MOST_TOKENS:
        return NotImplemented
    pages = call.pages[: ceil_div(call.context, size)]
    for turn in kernel.loop(ceil_div(heads - cluster.index, cluster.count)):
        head = turn * cluster.count + cluster.index
        shapes = [((tokens, width), bf16), ((pages.shape[0], size, 2, width), call.cache.dtype)]
        staged = call.cluster_rings.weights.next_parts(shapes)
        cluster.dma[1].copy(call.queries[:, head], staged[0])
        cluster.dma[1].gather(call.cache[:, :, head * kv_heads // heads], pages, staged[1])
        queries, kv = call.tile_rings.weights.next_parts(shapes)
        tile.dma[1].copy(staged[0], queries)
        tile.dma[1].copy(staged[1], kv)
        kv = kv.reshape(pages.shape[0] * size, 2, width)[: call.context]
        square = (tokens, kv.shape[0])
        scores, weights, out = call.sums_ring.next_parts(
            [(square, fp32), (square, bf16), ((tokens, width), fp32)]
        )

        def softmax(score):
            seen = score.positions(1) <= score.positions(0) + (call.context - tokens)
            score = seen.choose(score * call.scale, float("-inf"))
            weight = (score - score.max()).exp()
            return weight / weight.sum()

        tile.tensor.multiply(queries, kv[:, 0], scores, transposed=True)
        tile.vector.run(softmax, scores, weights)
        tile.tensor.multiply(weights, kv[:, 1], out)
        leaving, own = call.cluster_rings.results.next((tokens, width), bf16), tile.index == 0
        tile.dma[2].copy(out[: tokens * own], leaving[: tokens * own])
        cluster.dma[2].copy(leaving, call.out[:, head])
    return None
