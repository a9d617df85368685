"""Decode attention for many short sequences: a cluster takes a sequence, and a tile a KV head.

The shipped kernel cuts each head's keys over the tiles, and merges their results through HBM.

    maiaray estimate llama-3.2-1b --batch 128 --context 256 \
        --replace workloads/replacements/head_per_tile.py
"""

from maiaray.extending import DecodeAttention
from maiaray.lang import bf16, ceil_div, fp32, high, minimum

BLOCK_TOKENS = 256


def decode_attention(call: DecodeAttention):
    kernel, cluster, tile = call.kernel, call.kernel.cluster, call.kernel.tile
    sequences, heads, width = call.queries.shape
    pages, size, kv_heads, *_ = call.cache.shape
    crowded = high(sequences) >= 2 * cluster.count and tile.count / 2 < kv_heads <= tile.count
    if not crowded or call.cache.dtype is not bf16 or BLOCK_TOKENS % size:
        return NotImplemented
    group, entry = heads // kv_heads, 2 * width
    mine = slice(tile.index * group, (tile.index + 1) * group)
    head, busy = minimum(tile.index, kv_heads - 1), tile.index < kv_heads
    cache = call.cache.reshape(pages, size, kv_heads * entry)

    def update(score, total, top, mass):
        score = score * call.scale
        highest = top.maximum(score.max())
        weight, fade = (score - highest).exp(), (top - highest).exp()
        return weight, total * fade, highest, mass * fade + weight.sum()

    for turn in kernel.loop(ceil_div(sequences - cluster.index, cluster.count)):
        sequence = turn * cluster.count + cluster.index
        context = call.context(sequence)
        staged = call.cluster_rings.activations.next((heads, width), bf16)
        cluster.dma[0].copy(call.queries[sequence], staged)
        queries = call.tile_rings.activations.next(staged[mine].shape, bf16)
        tile.dma[0].copy(staged[mine], queries)
        rows = queries.shape[0]
        state = call.sums_ring.next_parts([((rows, n), fp32) for n in (width, 1, 1)])
        tile.vector.run(lambda: (0.0, -1e30, 0.0), [], state)

        for block in kernel.loop(ceil_div(context, BLOCK_TOKENS)):
            tokens = minimum(context - block * BLOCK_TOKENS, BLOCK_TOKENS)
            wanted = call.pages[sequence, block * BLOCK_TOKENS // size :][: ceil_div(tokens, size)]
            paged = call.cluster_rings.weights.next((wanted.shape[0], *cache.shape[1:]), bf16)
            cluster.dma[1].gather(cache, wanted, paged)
            own = paged.reshape(wanted.shape[0] * size, kv_heads, entry)[: tokens * busy, head]
            held = call.tile_rings.weights.next(own.shape, bf16)
            tile.dma[1].copy(own, held)

            shape = (rows, held.shape[0])
            scores, weights = call.tile_rings.results.next_parts([(shape, fp32), (shape, bf16)])
            tile.tensor.multiply(queries, held[:, :width], scores, transposed=True)
            tile.vector.run(update, [scores, *state], [weights, *state])
            tile.tensor.multiply(weights, held[:, width:], state[0], accumulate=True)

        result = call.tile_rings.results.next(queries.shape, bf16)
        tile.vector.run(lambda total, _, mass: total / mass, state, result)
        gathered = call.cluster_rings.results.next((heads, width), bf16)
        tile.dma[2 % tile.dma_engines].copy(result, gathered[mine])
        cluster.dma[2 % cluster.dma_engines].copy(gathered, call.out[sequence])
    return None
