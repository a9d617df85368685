"""The kernels that no example replaces. SwiGLU deals out columns instead of rows."""

from maiaray.extending import Swiglu
from maiaray.lang import bf16, ceil_div, high, round_up

MOST_ROWS = 16


def rms_norm(call):
    def program(*values):
        *terms, gain = values
        total = sum(terms[1 : len(call.terms)], terms[0]) * call.share
        total = total + terms[-1] if call.residual else total
        return total, total / ((total * total).mean() + call.epsilon).sqrt() * gain

    inputs = [*call.terms, *filter(None, [call.residual])]
    call.map_rows(program, inputs, [call.total, call.out], [call.gain])


def multiply(call):
    half = high(call.weights.shape[0]) // 2
    for part in (slice(half), slice(half, None)):
        call.multiply(
            call.left, call.weights[part], call.out[:, part], call.bias and call.bias[part]
        )


def swiglu(call: Swiglu):
    kernel, cluster, tile = call.kernel, call.kernel.cluster, call.kernel.tile
    rows, width = map(high, call.out.shape)
    share = round_up(ceil_div(width, cluster.count * tile.count), 32)
    # A tile holds its columns of the gate and of up, and its cluster those of all its tiles.
    room_bytes = min(
        *(ring.slot_bytes for ring in call.tile_rings),
        *(ring.slot_bytes // tile.count for ring in call.cluster_rings),
    )
    if rows > MOST_ROWS or 2 * rows * share * bf16.group_bytes > room_bytes:
        return NotImplemented

    first = cluster.index * tile.count * share
    ours = slice(first, first + tile.count * share)
    mine = slice(tile.index * share, (tile.index + 1) * share)
    sources, target = [call.gate[:, ours], call.up[:, ours]], call.out[:, ours]

    staged = call.cluster_rings.activations.next_parts([(target.shape, bf16)] * 2)
    held = call.tile_rings.activations.next_parts([(target[:, mine].shape, bf16)] * 2)
    for source, in_cluster in zip(sources, staged, strict=True):
        cluster.dma[0].copy(source, in_cluster)
    for in_cluster, in_tile in zip(staged, held, strict=True):
        tile.dma[0].copy(in_cluster[:, mine], in_tile)

    result = call.tile_rings.results.next(held[0].shape, bf16)
    kernel.tile.vector.run(lambda gate, up: gate * gate.sigmoid() * up, held, result)

    # Engine 1 is left to the next multiply's weights, which load meanwhile.
    gathered = call.cluster_rings.results.next(target.shape, bf16)
    tile.dma[2 % tile.dma_engines].copy(result, gathered[:, mine])
    cluster.dma[2 % cluster.dma_engines].copy(gathered, target)
    return None
