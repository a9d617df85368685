"""Attention in FP8, written for its peak rate: the softmax never waits for a multiply.

Each tile has two blocks of queries. While the vector processor works on one's scores, the tensor
unit applies the other's weights and scores its next keys.
"""

from typing import NamedTuple

from maiaray.lang import Kernel, Tensor, Value, bf16, fp8, fp32

QUERIES, KEYS = 128, 1024
"""In a block."""

_BELOW_ANY_SCORE = -1e30


class _QueryBlock(NamedTuple):
    queries: Tensor
    scores: Tensor
    weights: Tensor
    total: Tensor
    top: Tensor
    mass: Tensor


def fp8_attention(
    kernel: Kernel, queries: Tensor, keys: Tensor, values: Tensor, out: Tensor
) -> None:
    """A head for each cluster, without a mask.

    `queries` and `out` are (clusters, tiles, 2 x QUERIES, width). `keys` and `values` are
    (clusters, a multiple of KEYS, width).
    """
    cluster, tile = kernel.cluster, kernel.tile
    queries, keys, values, out = (each[cluster.index] for each in (queries, keys, values, out))
    width, context = int(keys.shape[1]), int(keys.shape[0])  # type: ignore[arg-type]
    staged_queries = cluster.buffer((tile.count, 2 * QUERIES, width), fp8)
    staged_out = cluster.buffer((tile.count, 2 * QUERIES, width), bf16)
    rings = [(cluster.ring((KEYS, width), fp8), tile.ring((KEYS, width), fp8)) for _ in range(2)]
    parts = [(width, fp8), (KEYS, fp32), (KEYS, fp8), (width, fp32), (1, fp32), (1, fp32)]
    blocks = [
        _QueryBlock(*(tile.buffer((QUERIES, n), dtype) for n, dtype in parts)) for _ in range(2)
    ]
    halves = slice(QUERIES), slice(QUERIES, None)

    def fetch(source: Tensor, lane: int) -> Tensor:
        staged, held = (ring.next(source.shape) for ring in rings[lane])
        cluster.dma[lane].copy(source, staged)
        tile.dma[lane].copy(staged, held)
        return held

    def update(score: Value, total: Value, top: Value, mass: Value) -> tuple[Value, ...]:
        scale = width**-0.5
        new_top = top.maximum(score.max() * scale)
        weight, fade = (score * scale - new_top).exp(), (top - new_top).exp()
        return weight, total * fade, new_top, mass * fade

    # The tensor unit has time to spare, so it also sums the weights.
    ones = tile.buffer((KEYS, 1), fp8)
    tile.vector.run(lambda: 1.0, [], ones)
    cluster.dma.copy(queries, staged_queries)
    first_keys = fetch(keys[:KEYS], 0)
    for block, half in zip(blocks, halves, strict=True):
        tile.dma.copy(staged_queries[tile.index, half], block.queries)
        tile.vector.run(lambda: (0.0, _BELOW_ANY_SCORE, 0.0), [], block[3:])
        tile.tensor.multiply(block.queries, first_keys, block.scores, transposed=True)
    for step in kernel.loop(context // KEYS):
        own_values = fetch(values[step * KEYS : (step + 1) * KEYS], 1)
        next_keys = fetch(keys[(step + 1) * KEYS : (step + 2) * KEYS], 0)
        for block in blocks:
            tile.vector.run(update, [block.scores, *block[3:]], [block.weights, *block[3:]])
            tile.tensor.multiply(block.weights, own_values, block.total, accumulate=True)
            tile.tensor.multiply(block.weights, ones, block.mass, accumulate=True)
            scores = block.scores[:, : next_keys.shape[0]]
            tile.tensor.multiply(block.queries, next_keys, scores, transposed=True)
    for block, half in zip(blocks, halves, strict=True):
        tile.vector.run(lambda total, mass: total / mass, [block.total, block.mass], block.total)
        tile.dma.copy(block.total, staged_out[tile.index, half])
    cluster.dma.copy(staged_out, out)
