"""Latent attention: the cache holds one short vector a token, from which all heads' KV follow.

A prefill expands its context into keys and values. A decode would spend most of its time on that,
so it turns its queries into the latent space instead, and its results back.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from maiaray.kernels.attention import Attention, HeadGroups, prefill_attention
from maiaray.kernels.batched import multiply_heads
from maiaray.kernels.caches import Contiguous, Paged
from maiaray.kernels.multiply import multiply
from maiaray.kernels.pointwise import Rotation, rms_normed
from maiaray.kernels.rows import Operands, map_pieces, map_rows
from maiaray.kernels.softmax import Scoring
from maiaray.kernels.workspace import Picked
from maiaray.lang import Int, Tensor, Value, ceil_div, high, minimum
from maiaray.models.layers.attention import OUTPUT, CachedAttention, flat, frequencies, rows_of
from maiaray.models.layers.block import BlockKind, BlockProgram, Part, Stack, Variant
from maiaray.models.parallel.sharding import Shard
from maiaray.models.spec.cache import CacheSpec
from maiaray.models.spec.rope import Rope
from maiaray.models.spec.tensors import LAYER, Linear, Source, spelt
from maiaray.models.stage.context import LayerContext, MicroBatch

_KV_UP = "kv up"
_EPSILON = 1e-6
"""Of the two inner norms, whatever the config says of the others."""


@dataclass(frozen=True, kw_only=True)
class LatentAttention(BlockKind):
    heads: int
    query_rank: int | None
    kv_rank: int
    plain_dim: int
    """Of a head's query and key, beside the `rotary_dim` that is rotated."""
    rotary_dim: int
    value_dim: int
    rope: Rope
    scale: float

    @property
    def most_shards(self) -> int:
        return self.heads

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.heads, 1, (1, self.kv_rank + self.rotary_dim), compressed=True)

    def tensors(self, width: int, layer: int) -> dict[str, Source]:
        module, heads, rank = spelt(f"{LAYER}.self_attn", layer), self.heads, self.query_rank

        def matrix(name: str, outputs: int, inputs: int) -> Source:
            return Linear(f"{module}.{name}").source(outputs, inputs)

        queries = heads * (self.plain_dim + self.rotary_dim)
        sources = {
            "kv down": matrix("kv_a_proj_with_mqa", self.kv_rank + self.rotary_dim, width),
            "k norm": Source(f"{module}.kv_a_layernorm.weight", (self.kv_rank,)),
            _KV_UP: matrix("kv_b_proj", heads * (self.plain_dim + self.value_dim), self.kv_rank),
            "output": matrix("o_proj", width, heads * self.value_dim),
        }
        if rank is None:
            return sources | {"q": matrix("q_proj", queries, width)}
        return sources | {
            "q down": matrix("q_a_proj", rank, width),
            "q norm": Source(f"{module}.q_a_layernorm.weight", (rank,)),
            "q": matrix("q_b_proj", queries, rank),
        }

    def stacks(self, shard: Shard, layers: Sequence[int]) -> dict[str, Stack]:
        heads = shard.part(self.heads)
        queries: Part = ("q", rows_of(heads, self.plain_dim + self.rotary_dim), None)
        by_stack: dict[str, list[Part]] = {
            OUTPUT: [("output", None, rows_of(heads, self.value_dim))],
            "k norm": [("k norm", None, None)],
            _KV_UP: [(_KV_UP, rows_of(heads, self.plain_dim + self.value_dim), None)],
            "qkv": [
                ("q down", None, None) if self.query_rank else queries,
                ("kv down", None, None),
            ],
        }
        if self.query_rank:
            by_stack |= {"q norm": [("q norm", None, None)], "q up": [queries]}
        found = {name: self.stack(shard, layers, *parts) for name, parts in by_stack.items()}
        # Decode sums over its rows and prefill over its columns. Scales could serve only one.
        found[_KV_UP] = found[_KV_UP]._replace(plain=True)
        return found | frequencies(self.rope, self.rotary_dim)

    def program(self, stage: LayerContext, variant: Variant) -> BlockProgram:
        return LatentProgram(self, stage, variant)


class LatentProgram(CachedAttention):
    def __init__(self, latent: LatentAttention, stage: LayerContext, variant: Variant) -> None:
        super().__init__(stage, variant, latent.kv_rank, Scoring(latent.scale))
        self._latent, self._entry = latent, latent.cache.entry[1]
        rows, heads, entry = stage.most.rows, self.heads, self._entry
        head = (rows, heads, latent.plain_dim + latent.rotary_dim)
        self._projected = stage.buffer("qkv", rows, self.layout("qkv").rows)
        self._unrotated = (
            self._projected[:, :-entry].reshape(*head) if not latent.query_rank else None
        )
        self._queries = stage.buffer("queries", *head)
        self._attended = stage.buffer("attended", rows, heads, latent.value_dim)

    def begin(self, batch: MicroBatch, layer: Int) -> None:
        stage, latent, rows = self.stage, self._latent, batch.rows
        entry, rank, plain = self._entry, latent.kv_rank, latent.plain_dim
        positions = stage.positions[batch.micro, :rows, None]
        self.apply("qkv", batch, layer, batch.normed, self._projected[:rows])

        def cached(position: Value, kv: Value, speeds: Value, gain: Value) -> Value:
            rotate = Rotation(position, speeds, latent.rope.gain)
            rotated = rotate(kv.columns(rank, entry), latent.rope.interleaved)
            return rms_normed(kv.columns(0, rank), gain, _EPSILON).join(rotated)

        def query(position: Value, heads: Value, speeds: Value) -> Value:
            rotate = Rotation(position, speeds, latent.rope.gain)
            rotated = rotate(
                heads.columns(plain, plain + latent.rotary_dim), latent.rope.interleaved
            )
            return heads.columns(0, plain).join(rotated)

        inputs = [positions, self._projected[:rows, -entry:]]
        outputs, gains = [self.entries[:rows, 0, 0]], self.vectors(layer, "k norm", "q norm")
        if self._unrotated:
            unrotated = self._unrotated[:rows]
            with stage.operation("latent norm", batch, layer):
                map_rows(stage.space, cached, inputs, outputs, gains)
        else:
            short = stage.buffer("latent queries", stage.most.rows, latent.query_rank or 0)[:rows]
            unrotated = stage.buffer("unrotated", *map(high, self._queries.shape))[:rows]
            with stage.operation("latent norm", batch, layer):
                map_rows(
                    stage.space,
                    lambda position, kv, q, speeds, gain, q_gain: (
                        cached(position, kv, speeds, gain),
                        rms_normed(q, q_gain, _EPSILON),
                    ),
                    [*inputs, self._projected[:rows, :-entry]],
                    [*outputs, short],
                    gains,
                )
            self.apply("q up", batch, layer, short, flat(unrotated))
        self.store(batch, layer)
        with stage.operation("rotary", batch, layer):
            map_pieces(
                stage.space,
                query,
                self.heads,
                lambda some: (
                    [positions[..., None], unrotated[:, some]],
                    [self._queries[:rows, some]],
                ),
                gains[:1],
            )

    def attend(self, batch: MicroBatch, layer: Int) -> Tensor:
        stage = self.stage
        expansion = stage.resident.matrix(_KV_UP + self.variant.suffix, self.index(layer))
        if stage.most.decodes:
            with stage.when(batch.decodes > 0):
                self._decode_absorbed(batch, layer, expansion)
        with stage.operation("attention", batch, layer):
            for number, rows, cache, context in self.prefills(batch, layer):
                with stage.operation(_KV_UP, batch, layer):
                    keys = self._expanded(cache, context, expansion)
                groups = [HeadGroups(0, 0, self.heads, 1)]
                attention = Attention(groups, keys.entry, Scoring(self._latent.scale))
                operands = (self._queries[rows], keys, context, self._attended[rows])
                prefill_attention(stage.space, attention, *operands, sequence=number)
        return self._attended[: batch.rows]

    def _decode_absorbed(self, batch: MicroBatch, layer: Int, expansion: Tensor) -> None:
        stage, rank, plain = self.stage, self._latent.kv_rank, self._latent.plain_dim
        most, heads, rows = stage.most.decodes, self.heads, slice(batch.decodes)
        by_head = expansion.reshape(heads, plain + self._latent.value_dim, rank)
        absorbed = stage.buffer("absorbed queries", most, heads, self._entry)[rows]
        mixed = stage.buffer("attended latents", most, heads, rank)[rows]
        queries = self._queries[rows]
        with stage.operation("k up", batch, layer):
            stage.kernel.device.dma.copy(queries[..., plain:], absorbed[..., rank:])
            operands = (queries[..., :plain], by_head[:, :plain], absorbed[..., :rank])
            multiply_heads(stage.space, *operands, transposed=False)
        with stage.operation("attention", batch, layer):
            self.decode(batch, layer, absorbed, mixed)
        with stage.operation("v up", batch, layer):
            operands = (mixed, by_head[:, plain:], self._attended[rows])
            multiply_heads(stage.space, *operands, transposed=True)

    def _expanded(self, cache: Paged, context: Int, expansion: Tensor) -> Contiguous:
        stage, rank, plain = self.stage, self._latent.kv_rank, self._latent.plain_dim
        size, entry, most = stage.plan.paging.page_tokens, self._entry, stage.step.expanded
        pages = stage.buffer("latent context", ceil_div(most, size), size, entry)
        count = minimum(ceil_div(context, size), pages.shape[0])
        own = cache.pages[:count]

        def copied(tokens: slice) -> Operands:
            picked = Picked(cache.pool[:, tokens, 0, 0], own, -cache.first_page)
            return [picked], [pages[: own.shape[0], tokens]]

        map_pieces(stage.space, lambda page: page, size, copied)
        latents = pages.reshape(high(pages.shape[0]) * size, entry)[:most][:context]
        both = stage.buffer("expanded KV", most, self.heads, plain + self._latent.value_dim)
        multiply(stage.space, latents[:, :rank], expansion, flat(both[:context]))
        by_head = both.permute(1, 0, 2)
        return Contiguous(by_head[..., :plain], by_head[..., plain:], latents[:, rank:])
