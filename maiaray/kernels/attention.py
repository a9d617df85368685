"""Causal grouped-query attention over a KV cache in HBM, with a running softmax.

Prefill deals queries out to the tiles, which all read the same keys. Decode has too few queries
for that, so it deals out the keys and then merges the tiles' partial results.
"""

from collections.abc import Sequence
from typing import NamedTuple

from maiaray.kernels.rows import map_rows
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Int, Tensor, Value, bf16, ceil_div, fp32, high, maximum, minimum, round_up

_PREFILL_ROWS = 128
_LEAST_KEYS = 128
"""A smaller share of a decode's keys costs more to merge than it saves."""

_PADDING_BYTES = 8


class HeadGroups(NamedTuple):
    """Consecutive KV heads that each serve `size` consecutive query heads."""

    first_query: int
    first_kv: int
    kv_heads: int
    size: int

    def queries(self, kv_head: Int) -> slice:
        first = self.first_query + kv_head * self.size
        return slice(first, first + self.size)


class _RunningSoftmax:
    """A tile's queries, (tokens, heads, head_dim), with what their keys so far add up to.

    Each query's state is its weighted sum of values, its highest score, and its sum of weights.
    """

    def __init__(self, space: Workspace, queries: Tensor, scale: float | None) -> None:
        self._space = space
        tokens, heads, head_dim = queries.shape
        self.head_dim = high(head_dim)
        self._scale = self.head_dim**-0.5 if scale is None else scale
        self._rows = tokens * heads
        self._queries = queries
        self.state = space.sums.next((tokens, heads, head_dim + 2), fp32)
        space.kernel.tile.vector.run(lambda: (0.0, float("-inf"), 0.0), [], self._parts())

    def attend(self, block: Sequence[Tensor], visible: Int | None = None) -> None:
        """Take in a block's keys and values. Token t sees those up to `visible + t`, or all."""
        keys, values = block
        tile, head_dim = self._space.kernel.tile, self.head_dim
        shape = (*self._queries.shape[:2], keys.shape[0])
        scores, weights = self._space.results.held.next_parts([(shape, fp32), (shape, bf16)])
        tile.tensor.multiply(self._flat(self._queries), keys, self._flat(scores), transposed=True)

        def update(score: Value, total: Value, top: Value, mass: Value) -> tuple[Value, ...]:
            score = score * self._scale
            if visible is not None:
                seen = score.positions(2) <= score.positions(0) + visible
                score = seen.choose(score, float("-inf"))
            new_top = top.maximum(score.max())
            weight, fade = (score - new_top).exp(), (top - new_top).exp()
            return weight, total * fade, new_top, mass * fade + weight.sum()

        tile.vector.run(update, [scores, *self._parts()], [weights, *self._parts()])
        total = self._flat(self.state)[:, :head_dim]
        tile.tensor.multiply(self._flat(weights), values, total, accumulate=True)

    def normalise(self, out: Tensor) -> None:
        total, _, mass = self._parts()
        self._space.kernel.tile.vector.run(lambda a, b: a / b, [total, mass], out)

    def _parts(self) -> list[Tensor]:
        state, head_dim = self.state, self.head_dim
        return [state[..., :head_dim], state[..., head_dim:-1], state[..., -1:]]

    def _flat(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self._rows, tensor.shape[2])


def prefill_attention(
    space: Workspace,
    groups: Sequence[HeadGroups],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    first_position: Int,
    out: Tensor,
    *,
    causal: bool = True,
    scale: float | None = None,
) -> None:
    """`queries` and `out` are (batch, tokens, heads, head_dim); the cache is (batch, KV heads,
    positions, head_dim), and already holds these tokens. Unless `causal`, all of it is seen.
    """
    kernel = space.kernel
    cluster, tile = kernel.cluster, kernel.tile
    batch, tokens = map(high, queries.shape[:2])
    rows = min(_PREFILL_ROWS, _most_rows(space, groups, queries))
    for group in groups:
        fair = max(ceil_div(tokens, tile.count), kernel.system.tensor.rows // group.size)
        share = max(min(fair, rows // group.size, tokens), 1)
        step = _most_keys(space, keys, values, share * group.size, 1)
        span = share * tile.count
        spans = ceil_div(tokens, span)
        mine = slice(tile.index * share, (tile.index + 1) * share)
        items = batch * spans * group.kv_heads
        for turn in kernel.loop(ceil_div(items - cluster.index, cluster.count)):
            item = turn * cluster.count + cluster.index
            head, first = item % group.kv_heads, item // group.kv_heads % spans * span
            sequence = item // (group.kv_heads * spans)
            ours = (sequence, slice(first, first + span), group.queries(head))
            (staged,) = space.activations.stage(queries[ours])
            (held,) = space.activations.fetch(staged[mine])
            softmax = _RunningSoftmax(space, held, scale)
            my_first = first_position + first + mine.start
            my_end = (my_first + held.shape[0] if causal else keys.shape[2]) * (held.shape[0] > 0)
            end = first_position + first + staged.shape[0] if causal else keys.shape[2]
            for block in kernel.loop(ceil_div(end, step)):
                start = block * step
                cached = (sequence, group.first_kv + head, slice(start, minimum(start + step, end)))
                staged_kv = space.weights.stage(keys[cached], values[cached])
                held_kv = space.weights.fetch(*(each[: my_end - start] for each in staged_kv))
                softmax.attend(held_kv, visible=my_first - start if causal else None)
            result = space.results.held.next(held.shape, out.dtype)
            softmax.normalise(result)
            space.results.store([result], [out[ours]], mine)


def decode_attention(
    space: Workspace,
    groups: Sequence[HeadGroups],
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    context: Int,
    out: Tensor,
    *,
    scale: float | None = None,
) -> None:
    """`queries` and `out` are (batch, heads, head_dim). Each query sees `context` positions."""
    kernel = space.kernel
    cluster, tile = kernel.cluster, kernel.tile
    batch, heads, head_dim = map(high, queries.shape)
    _most_rows(space, groups, queries)
    ranges = max(cluster.count // (batch * sum(group.kv_heads for group in groups)), 1)
    granule = kernel.system.tensor.columns
    share = maximum(round_up(ceil_div(context, ranges * tile.count), granule), _LEAST_KEYS)
    most = min(_most_keys(space, keys, values, group.size, tile.count) for group in groups)
    step = minimum(round_up(ceil_div(share, ceil_div(share, most)), granule), most)
    span = share * tile.count
    mine = slice(tile.index * step, (tile.index + 1) * step)
    partials = kernel.device.buffer((batch, heads, ranges * tile.count, head_dim + 2), fp32)

    def busy_tiles(length: Int) -> Int:
        return minimum(ceil_div(length, step), tile.count)

    for group in groups:
        used = minimum(ceil_div(context, span), ranges)
        items = batch * group.kv_heads * used
        for turn in kernel.loop(ceil_div(items - cluster.index, cluster.count)):
            item = turn * cluster.count + cluster.index
            head, sequence = item % group.kv_heads, item // group.kv_heads % batch
            part = item // (group.kv_heads * batch)
            cached = (
                sequence,
                group.first_kv + head,
                slice(part * span, minimum((part + 1) * span, context)),
            )
            our_keys, our_values = keys[cached], values[cached]
            tiles = busy_tiles(our_keys.shape[0])
            (staged,) = space.activations.stage(queries[sequence, group.queries(head)])
            (held,) = space.activations.fetch(staged[None][: tile.index < tiles])
            softmax = _RunningSoftmax(space, held, scale)
            for block in kernel.loop(ceil_div(our_keys.shape[0], step * tile.count)):
                ours = slice(block * step * tile.count, (block + 1) * step * tile.count)
                staged_kv = space.weights.stage(our_keys[ours], our_values[ours])
                softmax.attend(space.weights.fetch(*(each[mine] for each in staged_kv)))
            first = part * tile.count
            target = partials[sequence, group.queries(head), first : first + tiles].permute(1, 0, 2)
            space.results.store([softmax.state], [target], slice(tile.index, tile.index + 1))

    def merge(states: Value) -> Value:
        top, mass = (
            states.columns(head_dim, head_dim + 1),
            states.columns(head_dim + 1, head_dim + 2),
        )
        fade = (top - top.max(1)).exp()
        return (states.columns(0, head_dim) * fade).sum(1) / (mass * fade).sum(1)

    full = (context - 1) // span
    filled = full * tile.count + busy_tiles(context - full * span)
    by_query = partials.reshape(batch * heads, *partials.shape[2:])
    map_rows(space, merge, [by_query[:, :filled]], [out.reshape(batch * heads, 1, head_dim)])


def _most_rows(space: Workspace, groups: Sequence[HeadGroups], queries: Tensor) -> int:
    """How many queries a tile can hold. An error if that is less than a group."""
    tiles, head_dim = space.kernel.tile.count, high(queries.shape[-1])
    state_bytes = (head_dim + 2) * fp32.group_bytes
    most = min(
        min(space.sums.slot_bytes, space.results.tile_bytes(tiles)) // state_bytes,
        space.activations.tile_bytes(tiles) // (head_dim * queries.dtype.group_bytes),
    )
    if most < max(group.size for group in groups):
        raise space.too_small("one group of queries")
    return most


def _most_keys(
    space: Workspace, keys: Tensor, values: Tensor, rows: int, sharing_tiles: int
) -> int:
    granule = space.kernel.system.tensor.columns
    entry_bytes = high(keys.shape[-1]) * (keys.dtype.group_bytes + values.dtype.group_bytes)
    most = min(
        (space.weights.tile_bytes(sharing_tiles) - _PADDING_BYTES) // entry_bytes,
        (space.results.held.slot_bytes - _PADDING_BYTES)
        // (rows * (fp32.group_bytes + bf16.group_bytes)),
    )
    if most < 1:
        raise space.too_small("one key and its scores")
    return most - most % granule or most
