"""From tokens to vectors, and from logits back to a token."""

from maiaray.kernels.rows import map_rows, rows_per_tile
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Int, Tensor, Value, ceil_div, fp32, high


def embed(space: Workspace, table: Tensor, first_token: Int, tokens: Tensor, out: Tensor) -> None:
    """`out[i] = table[tokens[i] - first_token]`, or zeros for a token that another chip holds."""
    kernel = space.kernel
    cluster, ring = kernel.cluster, space.activations.staged
    count, width = out.shape
    most = ring.slot_bytes // high(out[:1].size_bytes)
    if most < 1:
        raise space.too_small("one row of the embedding")
    share = min(ceil_div(count, cluster.count), most)
    for turn in kernel.loop(ceil_div(ceil_div(count, share) - cluster.index, cluster.count)):
        first = (turn * cluster.count + cluster.index) * share
        ours = slice(first, first + share)
        block = ring.next((out[ours].shape[0], width), out.dtype)
        cluster.dma.gather(table, tokens[ours], block, first_row=first_token, fill=True)
        cluster.dma[cluster.dma_engines - 1].copy(block, out[ours])


def best_of_logits(space: Workspace, logits: Tensor, first_token: Int, best: Tensor) -> None:
    """`best[row]` becomes the row's highest logit and its token, the lowest among equals."""
    rows, columns = map(high, logits.shape)
    fitting = rows_per_tile(space, [logits[:, :1]], [best[:, :0]])
    pieces = high(ceil_div(columns, max(fitting, 1)))
    width = ceil_div(columns, pieces)
    candidates = best[:, None]
    if pieces > 1:
        candidates = space.kernel.device.buffer((rows, pieces, 2), fp32)
    for piece in space.kernel.loop(pieces):
        first = piece * width

        def program(values: Value, token: Int = first_token + first) -> Value:
            return values.max().join(values.argmax() + token)

        map_rows(space, program, [logits[:, first : first + width]], [candidates[:, piece]])
    if pieces > 1:
        map_rows(space, _winner, [candidates], [best[:, None]])


def choose_token(space: Workspace, candidates: Tensor, tokens: Tensor) -> None:
    """`tokens[row]` becomes the token of the best among the row's (logit, token) pairs."""
    map_rows(
        space, lambda pairs: _winner(pairs).columns(1, 2), [candidates], [tokens[:, None, None]]
    )


def _winner(pairs: Value) -> Value:
    logits, tokens = pairs.columns(0, 1), pairs.columns(1, 2)
    top = logits.max(-2)
    return top.join((logits == top).choose(tokens, float("inf")).min(-2))
