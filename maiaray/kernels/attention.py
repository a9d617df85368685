"""Causal grouped-query attention over a KV cache in HBM.

Prefill deals queries out to the tiles, which all read the same keys. Decode has too few queries
for that, so it deals out the keys and then merges the tiles' partial results.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from maiaray.kernels.caches import Cache, Entry
from maiaray.kernels.rows import map_rows
from maiaray.kernels.softmax import STATE_EXTRAS, RunningSoftmax, Scoring, merged, normalised
from maiaray.kernels.workspace import Workspace, nth
from maiaray.lang import Int, Tensor, Value, bf16, ceil_div, fp32, high, maximum, minimum, round_up

_PREFILL_ROWS = 128
LEAST_KEYS = 128
"""A smaller share of a decode's keys costs more to merge than it saves."""

_PADDING_BYTES = 8


class HeadGroups(NamedTuple):
    """Consecutive KV heads that each serve `size` consecutive query heads."""

    first_query: int
    first_kv: int
    kv_heads: int
    size: int
    skipped: int = 0
    """Query heads between those of one KV head and those of the next."""

    def queries(self, kv_head: Int) -> slice:
        first = self.first_query + kv_head * (self.size + self.skipped)
        return slice(first, first + self.size)

    def parts(self, most: int) -> list["HeadGroups"]:
        """The same heads, in groups of at most that size."""
        count = ceil_div(self.size, most)
        edges = pairwise(part * self.size // count for part in range(count + 1))
        return [
            self._replace(
                first_query=self.first_query + first,
                size=end - first,
                skipped=self.skipped + self.size - (end - first),
            )
            for first, end in edges
        ]


class Attention(NamedTuple):
    groups: Sequence[HeadGroups]
    entry: Entry
    scoring: Scoring


def prefill_attention(
    space: Workspace,
    attention: Attention,
    queries: Tensor,
    cache: Cache,
    context: Int,
    out: Tensor,
    *,
    causal: bool = True,
    sequence: Int = 0,
) -> None:
    """`queries` and `out` are (tokens, heads, width), the last of one sequence's `context` tokens.

    Successive numbers for `sequence` start on different clusters, which short ones need.
    """
    kernel, (groups, entry, scoring) = space.kernel, attention
    tile, tokens = kernel.tile, queries.shape[0]
    space.launch(queries)
    groups = _fitting_groups(space, groups, _most_rows(space, entry, queries))
    if _cuts_pages(space, entry, max(group.size for group in groups), 1):
        entry, cache = entry._replace(granule=1), cache.unaligned()
    for group in groups:
        share = prefill_share(space, entry, queries, group.size)
        step = _most_keys(space, entry, share * group.size, 1)
        span = share * tile.count
        mine = nth(tile.index, share)
        items = ceil_div(tokens, span) * group.kv_heads
        for item in space.dealt(items, first=sequence * items):
            head, first = item % group.kv_heads, item // group.kv_heads * span
            ours = (slice(first, first + span), group.queries(head))
            sinks = [scoring.sinks[ours[1], None]] if scoring.sinks else []
            staged, *sinks = space.activations.stage(queries[ours], *sinks)
            held, *sinks = space.activations.fetch(staged[mine], *sinks)
            softmax = RunningSoftmax(space, held, entry.value_width, scoring)
            position = context - tokens + first
            end = position + staged.shape[0] if causal else context
            my_end = position + mine.start + held.shape[0] if causal else context
            oldest = _oldest_seen(position + 1, scoring) // entry.granule * entry.granule
            for block in kernel.loop(ceil_div(end - oldest, step)):
                start = oldest + block * step
                kv_head, stop = group.first_kv + head, minimum(start + step, end)
                seen = slice((my_end - start) * (held.shape[0] > 0))
                staged_kv = cache.stage(space.weights, kv_head, start, stop)
                held_kv = cache.fetch(space.weights, [each[seen] for each in staged_kv])
                softmax.attend(held_kv, position + mine.start - start if causal else None)
            result = space.results.held.next((*held.shape[:2], entry.value_width), out.dtype)
            softmax.normalise(result, sinks)
            space.results.store([result], [out[ours]], mine)


def prefill_share(space: Workspace, entry: Entry, queries: Tensor, group_size: int) -> int:
    """How many tokens of a KV head's queries a tile takes at once."""
    kernel, tokens = space.kernel, high(queries.shape[0])
    fitting = _most_rows(space, entry, queries)
    if _cuts_pages(space, entry, min(group_size, fitting), 1):
        entry = entry._replace(granule=1)
    fair = max(ceil_div(tokens, kernel.tile.count), kernel.system.tensor.rows // group_size)
    rows = min(_PREFILL_ROWS, fitting, _scored_rows(space, entry.granule))
    return max(min(fair, rows // group_size, tokens), 1)


def decode_attention(
    space: Workspace,
    attention: Attention,
    queries: Tensor,
    sequence_at: Callable[[Int], tuple[Cache, Int]],
    longest: Int,
    out: Tensor,
    *,
    by_cluster: bool = False,
) -> None:
    """`queries` and `out` are (sequences, heads, width).

    `sequence_at` gives a sequence's cache and its context, which is at most `longest`. With
    `by_cluster`, cluster n always reads share n of each cache, which may lie near it.
    """
    kernel, (groups, entry, scoring) = space.kernel, attention
    cluster, tile = kernel.cluster, kernel.tile
    batch, heads, width = queries.shape[0], high(queries.shape[1]), entry.value_width
    groups = _fitting_groups(space, groups, _most_rows(space, entry, queries) * tile.count)
    rows, splits = _deal_heads(space, entry, queries, max(group.size for group in groups))
    most_items = high(batch) * sum(group.kv_heads for group in groups)
    useful = ceil_div(high(longest), LEAST_KEYS * splits)
    parts = cluster.count if by_cluster else max(min(cluster.count // most_items, useful), 1)
    # One tile merges all of a query's partial results.
    room_bytes = space.activations.held.slot_bytes - _PADDING_BYTES * 2 - heads * fp32.group_bytes
    mergeable = room_bytes // ((width + STATE_EXTRAS) * fp32.group_bytes)
    if parts > mergeable:
        space.cut_finer("each cluster's part of a query's result")
        parts = 1 if by_cluster else max(mergeable, 1)
    splits = max(min(splits, mergeable // parts), 1)
    if cuts_pages := _cuts_pages(space, entry, rows, splits):
        entry = entry._replace(granule=1)
    most = _most_keys(space, entry, rows, splits)
    granule = math.gcd(most, math.lcm(entry.granule, kernel.system.tensor.columns))
    attended = longest - _oldest_seen(longest, scoring)
    busy = minimum(ceil_div(ceil_div(attended, parts), LEAST_KEYS), splits)
    my_heads, split = nth(tile.index // splits, rows), tile.index % splits
    states = kernel.device.buffer((high(batch), heads, splits * parts, width + STATE_EXTRAS), fp32)
    space.launch(queries)

    for group in groups:
        for item in space.dealt(batch * group.kv_heads * parts):
            part, head = item % parts, item // parts % group.kv_heads
            sequence = item // (parts * group.kv_heads)
            whole, context = sequence_at(sequence)
            cache, first, end = whole.share(_oldest_seen(context, scoring), context, part, parts)
            cache, origin = (cache.unaligned(), first) if cuts_pages else (cache, 0)
            share = maximum(ceil_div(end - origin, busy), 1)
            step = minimum(round_up(ceil_div(share, ceil_div(share, most)), granule), most)
            (staged,) = space.activations.stage(queries[sequence, group.queries(head), None])
            (held,) = space.activations.fetch(staged[my_heads, : split < busy])
            softmax = RunningSoftmax(space, held, width, scoring)
            for block in kernel.loop(ceil_div(end - origin, step * busy)):
                start = origin + block * step * busy
                stop = minimum(start + step * busy, end)
                staged_kv = cache.stage(space.weights, group.first_kv + head, start, stop)
                my_stop = (split + 1) * step * (held.size > 0)
                mine = slice(maximum(split * step, first - start), my_stop)
                softmax.attend(cache.fetch(space.weights, [each[mine] for each in staged_kv]))
            target = states[sequence, group.queries(head), part : busy * parts : parts]
            space.results.store([softmax.state], [target], my_heads, nth(split, 1))

    def merge(row: Value, partial: Value, *sinks: Value) -> Value:
        return normalised(*merged(partial, width), *(each.take(row % heads) for each in sinks))

    by_query = states.reshape(high(batch) * heads, *states.shape[2:])[: batch * heads]
    results = [out.reshape(batch * heads, 1, width)]
    sinks = [scoring.sinks] if scoring.sinks else []
    map_rows(space, merge, [by_query[:, : busy * parts]], results, sinks, numbered=True)


def _oldest_seen(context: Int, scoring: Scoring) -> Int:
    return 0 if scoring.window is None else maximum(context - scoring.window, 0)


def _fitting_groups(space: Workspace, groups: Sequence[HeadGroups], most: int) -> list[HeadGroups]:
    """A group of more than `most` queries is cut up, and each part reads the keys again."""
    if most < 1:
        raise space.too_small("one query")
    if any(group.size > most for group in groups):
        space.cut_finer("one group of queries")
    return [part for group in groups for part in group.parts(most)]


def _deal_heads(space: Workspace, entry: Entry, queries: Tensor, size: int) -> tuple[int, int]:
    """How many of a group's heads a tile takes, and how many tiles divide the keys for those."""
    tiles, fitting = space.kernel.tile.count, _most_rows(space, entry, queries)
    rows = max(min(size, fitting, space.kernel.system.tensor.rows), ceil_div(size, tiles))
    return rows, tiles // ceil_div(size, rows)


def _most_rows(space: Workspace, entry: Entry, queries: Tensor) -> int:
    """How many queries a tile can hold."""
    tiles = space.kernel.tile.count
    state_bytes = (entry.value_width + STATE_EXTRAS) * fp32.group_bytes
    query_bytes = entry.key_width * queries.dtype.group_bytes + fp32.group_bytes
    return min(
        min(space.sums.slot_bytes, space.results.tile_bytes(tiles)) // state_bytes,
        space.activations.tile_bytes(tiles) // query_bytes,
    )


def _scored_rows(space: Workspace, keys: int) -> int:
    """For how many queries a tile can hold the scores of that many keys, or the reverse."""
    score_bytes = fp32.group_bytes + bf16.group_bytes
    return (space.results.held.slot_bytes - _PADDING_BYTES) // (keys * score_bytes)


def _fitting_keys(space: Workspace, entry: Entry, rows: int, sharing_tiles: int) -> int:
    room_bytes = space.weights.tile_bytes(sharing_tiles) - _PADDING_BYTES
    return min(room_bytes // entry.size_bytes, _scored_rows(space, rows))


def _cuts_pages(space: Workspace, entry: Entry, rows: int, sharing_tiles: int) -> bool:
    """Whether a tile has to take less than a page at a time."""
    if cuts := _fitting_keys(space, entry, rows, sharing_tiles) < entry.granule:
        space.cut_finer("one page of keys and their scores")
    return cuts


def _most_keys(space: Workspace, entry: Entry, rows: int, sharing_tiles: int) -> int:
    most = _fitting_keys(space, entry, rows, sharing_tiles)
    if most < 1:
        raise space.too_small("one key and its scores")
    wanted = math.lcm(entry.granule, space.kernel.system.tensor.columns)
    return most - most % (wanted if most >= wanted else entry.granule)
