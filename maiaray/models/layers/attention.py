"""Attention over the paged cache, with grouped queries."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

from maiaray.kernels.attention import Attention, decode_attention, prefill_attention, prefill_share
from maiaray.kernels.caches import Paged
from maiaray.kernels.calls import DecodeAttention
from maiaray.kernels.pointwise import Rotation
from maiaray.kernels.rows import Operands, holds_a_row, map_pieces, map_rows
from maiaray.kernels.softmax import Scoring
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Int, Kernel, Tensor, Value, bf16, high
from maiaray.models.layers.block import BlockKind, BlockProgram, Part, Piece, Stack, Variant
from maiaray.models.parallel.sharding import Shard
from maiaray.models.spec.cache import CacheSpec
from maiaray.models.spec.norms import Function, Norm
from maiaray.models.spec.rope import Rope
from maiaray.models.spec.tensors import Linear, Source, spelt
from maiaray.models.stage.context import LayerContext, MicroBatch
from maiaray.models.stage.plan import PoolPlan, Shape
from maiaray.models.stage.resident import slots_of
from maiaray.systems import System

FREQUENCIES, OUTPUT = "rotary frequencies", "attention output"
_HEAD_NORMS = ("q norm", "k norm", "v norm")
_LONGEST_CHUNK = 1 << 24


@dataclass(frozen=True, kw_only=True)
class GroupedAttention(BlockKind):
    heads: int
    kv_heads: int
    head_dim: int
    rope: Rope
    scale: float
    query: Linear
    key: Linear
    value: Linear
    """It may be `key`, which is then computed once."""
    output: Linear
    head_norms: tuple[Norm, ...] = ()
    """Of each head's query, its key, and perhaps its value."""
    scores: Function | None = None
    sinks: str | None = None
    """A tensor with the score, for each head, of a key that has no value."""
    window: int = 0

    @property
    def most_shards(self) -> int:
        return self.heads

    @property
    def cache(self) -> CacheSpec:
        return CacheSpec(self.heads, self.kv_heads, (2, self.head_dim), self.window)

    def cost_key(self) -> Self:
        return replace(self, window=0)

    def tensors(self, width: int, layer: int) -> dict[str, Source]:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        sources = {
            "query": self.query.source(queries, width, layer),
            "key": self.key.source(keys, width, layer),
            "value": self.value.source(keys, width, layer),
            "output": self.output.source(width, queries, layer),
        }
        if self.sinks:
            sources["sinks"] = Source(spelt(self.sinks, layer), (self.heads,))
        for norm in self.head_norms:
            sources |= zip(norm.tensors, norm.sources(self.head_dim, layer), strict=True)
        return sources

    def stacks(self, shard: Shard, layers: Sequence[int]) -> dict[str, Stack]:
        heads = shard.part(self.heads)
        queries, keys = (rows_of(n, self.head_dim) for n in (heads, shard.kv_heads(self.cache)))
        by_stack: dict[str, list[Part]] = {
            OUTPUT: [("output", None, queries)],
            "qkv": [("query", queries, None), ("key", keys, None)],
        }
        by_stack["qkv"] += [("value", keys, None)] * (self.value != self.key)
        by_stack["sinks"] = [("sinks", heads, None)] * bool(self.sinks)
        for name, norm in zip(_HEAD_NORMS, self.head_norms, strict=False):
            by_stack[name] = [(each, None, None) for each in norm.tensors]
        found = {
            name: self.stack(shard, layers, *parts) for name, parts in by_stack.items() if parts
        }
        return found | frequencies(self.rope, self.head_dim)

    def program(self, stage: LayerContext, variant: Variant) -> BlockProgram:
        return GroupedProgram(self, stage, variant)


def rows_of(heads: range, head_dim: int) -> range:
    return range(heads.start * head_dim, heads.stop * head_dim)


def frequencies(rope: Rope, head_dim: int) -> dict[str, Stack]:
    """No stack if nothing is rotated."""
    width = rope.width(head_dim)
    source = Source("", (width // 2,), "constant", compute=partial(rope.inverse_frequencies, width))
    return {FREQUENCIES: Stack.of(Piece.of(source))} if width else {}


def prefill_span(system: System, plan: PoolPlan, shape: Shape, group: int) -> int:
    """The most tokens of a chunk that a cluster takes at once; or 0 if all work on each chunk."""
    cache, kernel = plan.paging.groups[group], Kernel(system)
    if cache.compressed:
        return 0
    pages = kernel.device.buffer(plan.cache_shape(shape, group), plan.quantisation.kv)
    queries = kernel.device.buffer((_LONGEST_CHUNK, shape.heads(group), cache.entry[1]), bf16)
    entry = Paged.entry_of(pages, cache.entry[1])
    size = max(each.size for each in shape.head_groups[group])
    return kernel.tile.count * prefill_share(Workspace(kernel), entry, queries, size)


class CachedAttention(BlockProgram):
    """What all kinds of attention do with the cache."""

    def __init__(
        self, stage: LayerContext, variant: Variant, value_width: int, scoring: Scoring
    ) -> None:
        super().__init__(stage, variant)
        self._value_width, self._scoring, shape = value_width, scoring, stage.shape
        group = shape.cache_groups[variant.layers.index(True)] or 0
        pairs = zip(shape.cache_groups, variant.layers, strict=True)
        self._groups = [each or 0 if own else group for each, own in pairs]
        """The cache group of each layer. They differ only in their windows."""
        self._first_pages = stage.plan.first_pages(shape)
        self._head_groups = shape.head_groups[group]
        self.heads, self.kv_heads = shape.heads(group), shape.kv_heads(group)
        self._cache = stage.resident.caches[stage.config.cache_buffers[group]]
        entries = (stage.most.rows, *map(high, self._cache.shape[2:]))
        self.entries = stage.buffer("new KV", *entries, dtype=self._cache.dtype)

    @abstractmethod
    def attend(self, batch: MicroBatch, layer: Int) -> Tensor:
        """From the queries and the cache, to each head's result."""

    def finish(self, batch: MicroBatch, layer: Int) -> None:
        attended = flat(self.attend(batch, layer))
        self.apply(OUTPUT, batch, layer, attended, batch.partial[: batch.rows])

    def vectors(self, layer: Int, *names: str) -> list[Tensor]:
        """The rotary frequencies, and those of the layer's vectors that the model has."""
        found = [self.vector(FREQUENCIES, 0), *(self.vector(n, self.index(layer)) for n in names)]
        return [each for each in found if each]

    def store(self, batch: MicroBatch, layer: Int) -> None:
        """Put the new entries into their pages."""
        stage = self.stage
        group, first_page = self._pages_of(layer)
        with stage.operation("KV write", batch, layer):
            stage.kernel.device.dma.scatter(
                self.entries[: batch.rows],
                stage.slots[batch.micro, group, : batch.rows],
                slots_of(self._cache),
                first_row=-first_page * stage.plan.paging.page_tokens,
            )
        stage.on_cached(batch, layer)

    def attention(self, layer: Int) -> Attention:
        stage, scoring = self.stage, self._scoring
        windows = [stage.config.cache_groups[each].window for each in self._groups]
        if any(windows):
            lengths = [each or stage.config.max_context for each in windows]
            scoring = scoring._replace(window=stage.lookup(lengths, layer))
        scoring = scoring._replace(sinks=self.vector("sinks", self.index(layer)))
        return Attention(self._head_groups, Paged.entry_of(self._cache, self._value_width), scoring)

    def decode(self, batch: MicroBatch, layer: Int, queries: Tensor, out: Tensor) -> None:
        stage = self.stage
        longest = stage.load(stage.counts[batch.micro, -1], 1, stage.step.context)
        if self._is_replaced(batch, layer, queries, longest, out):
            return
        crowded = stage.most.decodes * self.kv_heads >= stage.kernel.cluster.count
        decode_attention(
            stage.space,
            self.attention(layer),
            queries[: batch.decodes],
            lambda sequence: self._sequence(batch, layer, sequence),
            longest,
            out[: batch.decodes],
            by_cluster=stage.plan.paging.readers > 1 and not (stage.step.brief and crowded),
        )

    def _is_replaced(
        self, batch: MicroBatch, layer: Int, queries: Tensor, longest: Int, out: Tensor
    ) -> bool:
        """A user's kernel is offered only plain attention."""
        stage, rows = self.stage, slice(batch.decodes)
        if "decode_attention" not in stage.replacer or stage.config.has_windows:
            return False
        (group, first_page), scoring = self._pages_of(layer), self.attention(layer).scoring
        compressed = stage.config.cache_groups[self._groups[0]].compressed
        if compressed or scoring.sinks or scoring.adjust or len(self._head_groups) > 1:
            return False
        pages = stage.pages[batch.micro, group, rows]
        contexts = stage.sequences[batch.micro, rows, 2:]
        cache = self._cache[first_page:]
        operands = (queries[rows], cache, pages, contexts, longest, scoring.scale, out[rows])
        return stage.replacer.takes(DecodeAttention(stage.space, *operands))

    def prefills(self, batch: MicroBatch, layer: Int) -> Iterator[tuple[Int, slice, Paged, Int]]:
        """A loop that gives each one's number, rows, cache and context."""
        stage = self.stage
        for number in stage.kernel.loop(batch.prefills):
            described = stage.sequences[batch.micro, batch.decodes + number]
            first = stage.load(described[0], 0, stage.most.rows - 2)
            tokens = stage.load(described[1], 2, stage.step.longest_chunk)
            cache, context = self._sequence(batch, layer, batch.decodes + number)
            yield number, slice(first, first + tokens), cache, context

    def _sequence(self, batch: MicroBatch, layer: Int, sequence: Int) -> tuple[Paged, Int]:
        stage, (group, first_page) = self.stage, self._pages_of(layer)
        context = stage.load(stage.sequences[batch.micro, sequence, 2], 1, stage.config.max_context)
        pages, regions = stage.pages[batch.micro, group, sequence], stage.plan.paging.regions
        return Paged(self._cache, pages, first_page, self._value_width, regions), context

    def _pages_of(self, layer: Int) -> tuple[Int, Int]:
        return self.stage.lookup(self._groups, layer), self.stage.lookup(self._first_pages, layer)


class GroupedProgram(CachedAttention):
    def __init__(self, spec: GroupedAttention, stage: LayerContext, variant: Variant) -> None:
        super().__init__(stage, variant, spec.head_dim, Scoring(spec.scale, adjust=spec.scores))
        self._spec, rows, width = spec, stage.most.rows, spec.head_dim
        self._projected = stage.buffer("qkv", rows, self.layout("qkv").rows // width, width)
        self._queries = stage.buffer("queries", rows, self.heads, width)
        self._attended = stage.buffer("attended", rows, self.heads, width)

    def begin(self, batch: MicroBatch, layer: Int) -> None:
        stage, rows, heads, kv_heads = self.stage, batch.rows, self.heads, self.kv_heads
        projected = self._projected[:rows]
        self.apply("qkv", batch, layer, batch.normed, flat(projected))
        # The last heads are the keys again, if the values have no matrix of their own.
        parts = [projected[:, :heads], projected[:, heads:][:, :kv_heads], projected[:, -kv_heads:]]
        positions = stage.positions[batch.micro, :rows, None, None]
        outputs = [self._queries[:rows], self.entries[:rows]]
        vectors = self.vectors(layer, *_HEAD_NORMS)

        def entries(key: Value, value: Value) -> Value:
            return key.join(value).reshape(*key.shape[:2], *self._spec.cache.entry)

        def of_both(
            position: Value, query: Value, key: Value, value: Value, *shared: Value
        ) -> tuple[Value, ...]:
            query, key, value = self._prepared({0: query, 1: key, 2: value}, position, shared)
            return query, entries(key, value)

        def of_queries(position: Value, query: Value, *shared: Value) -> Value:
            return self._prepared({0: query}, position, shared)[0]

        def of_keys(position: Value, key: Value, value: Value, *shared: Value) -> Value:
            return entries(*self._prepared({1: key, 2: value}, position, shared))

        def by_heads(program: Callable[..., Value], inputs: list[Tensor], out: Tensor) -> None:
            def operands(some: slice) -> Operands:
                return [positions, *(each[:, some] for each in inputs)], [out[:, some]]

            map_pieces(stage.space, program, high(out.shape[1]), operands, vectors, launches=False)

        with stage.operation("rotary", batch, layer):
            if holds_a_row(stage.space, [positions, *parts], outputs, vectors):
                map_rows(stage.space, of_both, [positions, *parts], outputs, vectors)
            else:
                stage.space.cut_finer("one token's queries, keys and values")
                stage.space.launch(projected)
                by_heads(of_queries, parts[:1], outputs[0])
                by_heads(of_keys, parts[1:], outputs[1])
        self.store(batch, layer)

    def _prepared(
        self, heads: dict[int, Value], position: Value, shared: Sequence[Value]
    ) -> list[Value]:
        """Normed, and rotated but for values. `heads` has some of: queries 0, keys 1, values 2."""
        spec = self._spec
        rotates = spec.rope.width(spec.head_dim) > 0
        vectors = iter(shared[rotates:])
        for n, norm in enumerate(spec.head_norms):
            own = next(vectors) if norm.tensors else None
            if n in heads:
                heads[n] = norm.apply(heads[n], own)
        if not rotates:
            return list(heads.values())
        rotate = Rotation(position, shared[0], spec.rope.gain)
        return [self._rotated(rotate, each) if n < 2 else each for n, each in heads.items()]

    def _rotated(self, rotate: Rotation, heads: Value) -> Value:
        rope, head_dim = self._spec.rope, self._spec.head_dim
        if (width := rope.width(head_dim)) == head_dim:
            return rotate(heads, rope.interleaved)
        return rotate(heads.columns(0, width), rope.interleaved).join(
            heads.columns(width, head_dim)
        )

    def attend(self, batch: MicroBatch, layer: Int) -> Tensor:
        stage, queries, out = self.stage, self._queries, self._attended
        with stage.operation("attention", batch, layer):
            if stage.most.decodes:
                self.decode(batch, layer, queries, out)
            for number, rows, cache, context in self.prefills(batch, layer):
                operands = (queries[rows], cache, context, out[rows])
                prefill_attention(stage.space, self.attention(layer), *operands, sequence=number)
        return out[: batch.rows]


def flat(by_head: Tensor) -> Tensor:
    return by_head.reshape(by_head.shape[0], by_head.shape[1] * by_head.shape[2])
