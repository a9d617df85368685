"""Which layers, heads, feed-forward columns, experts and tokens each chip holds."""

from dataclasses import dataclass
from itertools import groupby

from maiaray.kernels.attention import HeadGroups
from maiaray.models.parallel.layout import Layout, Place
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.quantisation import Quantisation


@dataclass(frozen=True)
class Shard:
    layers: range
    heads: range
    kv_heads: range
    """A KV head whose queries lie on several chips is held by each of them."""
    groups: tuple[HeadGroups, ...]
    ffn: range
    shared_ffn: range
    experts: range
    expert_ffn: range
    vocabulary: range
    positions: range


def shard(config: ModelSpec, layout: Layout, place: Place[int], narrowing: Quantisation) -> Shard:
    heads = even_part(config.heads, layout.tp, place.shard)
    per_kv = config.heads // config.kv_heads
    sizes = [len(list(group)) for _, group in groupby(heads, lambda head: head // per_kv)]
    groups: list[HeadGroups] = []
    query = kv = 0
    for size, alike in groupby(sizes):
        groups.append(HeadGroups(query, kv, len(list(alike)), size))
        query, kv = query + groups[-1].kv_heads * size, kv + groups[-1].kv_heads
    first_kv = heads.start // per_kv
    experts, splits = config.experts, max(layout.tp // layout.ep, 1)

    def columns(width: int, parts: int) -> range:
        """Blocks that share a scale stay whole, if there are enough of them."""
        granule = narrowing.block[1] if narrowing.block else narrowing.weights.group
        blocks = -(-width // granule)
        if blocks < parts:
            granule, blocks = 1, width
        own = even_part(blocks, parts, place.shard % parts)
        return range(width)[own.start * granule : own.stop * granule]

    block = layout.expert_block(place.member, place.shard)
    return Shard(
        even_part(config.layers, layout.pp, place.stage),
        heads,
        range(first_kv, first_kv + kv),
        tuple(groups),
        columns(config.ffn_width, layout.tp),
        columns(experts.shared_width if experts else 0, layout.tp),
        even_part(experts.count if experts else 0, layout.ep, block),
        columns(experts.width if experts else 0, splits),
        even_part(config.vocabulary, layout.tp, place.shard),
        even_part(config.positions, layout.tp, place.shard),
    )


def even_part(length: int, parts: int, index: int) -> range:
    return range(index * length // parts, (index + 1) * length // parts)
