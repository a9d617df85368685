"""Attention over the paged cache, with grouped queries."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence

from maiaray.kernels.attention import Attention, decode_attention, prefill_attention
from maiaray.kernels.caches import Paged
from maiaray.kernels.calls import DecodeAttention
from maiaray.kernels.pointwise import Rotation
from maiaray.kernels.rows import Operands, holds_a_row, map_pieces, map_rows
from maiaray.kernels.softmax import Scoring
from maiaray.lang import Int, Tensor, Value, high
from maiaray.models.layers.context import Block, LayerContext, MicroBatch
from maiaray.models.layers.kv_transfer import Sender
from maiaray.models.layers.norm import apply_norm
from maiaray.models.layers.weight_layout import FREQUENCIES


class CachedAttention(Block):
    """What both kinds of attention do with the cache."""

    def __init__(self, stage: LayerContext, sender: Sender | None, value_width: int) -> None:
        self.stage, self._sender, self._value_width = stage, sender, value_width
        shape = (stage.most.rows, stage.shape.kv_heads, *stage.config.kv_entry)
        self.entries = stage.buffer("new KV", *shape, dtype=stage.plan.narrowing.kv)

    @abstractmethod
    def attend(self, lane: MicroBatch, layer: Int) -> Tensor:
        """From the queries and the cache, to each head's result."""

    def finish(self, lane: MicroBatch, layer: Int) -> None:
        attended = flat(self.attend(lane, layer))
        self.stage.apply(
            "attention output", lane, layer, layer, attended, lane.partial[: lane.rows]
        )

    def vectors(self, layer: Int, *names: str) -> list[Tensor]:
        """The rotary frequencies, and those of the layer's vectors that the model has."""
        resident = self.stage.resident
        found = [resident.vector(FREQUENCIES, 0), *(resident.vector(n, layer) for n in names)]
        return [each for each in found if each]

    def store(self, lane: MicroBatch, layer: Int) -> None:
        """Put the new entries into their pages."""
        stage = self.stage
        kind, first_page = self._pages_of(layer)
        with stage.operation("KV write", lane, layer):
            stage.kernel.device.dma.scatter(
                self.entries[: lane.rows],
                stage.slots[lane.micro, kind, : lane.rows],
                stage.resident.slots,
                first_row=-first_page * stage.plan.paging.page_tokens,
            )
        if self._sender:
            self._sender.send(lane, layer)

    def attention(self, layer: Int) -> Attention:
        stage, config = self.stage, self.stage.config
        window = None
        if any(stage.shape.windowed):
            lengths = [
                config.window if each else config.max_context for each in stage.shape.windowed
            ]
            window = stage.by_layer(lengths, layer)
        sinks = stage.resident.vector("sinks", layer)
        scoring = Scoring(config.score_scale, window, sinks, config.scores)
        entry = Paged.entry_of(stage.resident.cache, self._value_width)
        return Attention(stage.shape.groups, entry, scoring)

    def decode(self, lane: MicroBatch, layer: Int, queries: Tensor, out: Tensor) -> None:
        stage = self.stage
        longest = stage.load(stage.counts[lane.micro, -1], 1, stage.step.context)
        if self._is_replaced(lane, layer, queries, longest, out):
            return
        crowded = stage.most.decodes * stage.shape.kv_heads >= stage.kernel.cluster.count
        decode_attention(
            stage.space,
            self.attention(layer),
            queries[: lane.decodes],
            lambda sequence: self._sequence(lane, layer, sequence),
            longest,
            out[: lane.decodes],
            by_cluster=stage.plan.paging.readers > 1 and not (stage.step.brief and crowded),
        )

    def _is_replaced(
        self, lane: MicroBatch, layer: Int, queries: Tensor, longest: Int, out: Tensor
    ) -> bool:
        """A user's kernel is offered only plain attention."""
        stage, config, rows = self.stage, self.stage.config, slice(lane.decodes)
        special = config.latent or config.window or config.sinks or config.scores
        if "decode_attention" not in stage.replacer or special or len(stage.shape.groups) > 1:
            return False
        cache = stage.resident.cache[self._pages_of(layer)[1] :]
        pages, contexts = stage.pages[lane.micro, 0, rows], stage.sequences[lane.micro, rows, 2:]
        operands = (queries[rows], cache, pages, contexts, longest, config.score_scale, out[rows])
        return stage.replacer.takes(DecodeAttention(stage.space, *operands))

    def prefills(self, lane: MicroBatch, layer: Int) -> Iterator[tuple[Int, slice, Paged, Int]]:
        """A loop that gives each one's number, rows, cache and context."""
        stage = self.stage
        for number in stage.kernel.loop(lane.prefills):
            described = stage.sequences[lane.micro, lane.decodes + number]
            first = stage.load(described[0], 0, stage.most.rows - 2)
            tokens = stage.load(described[1], 2, stage.step.longest_chunk)
            cache, context = self._sequence(lane, layer, lane.decodes + number)
            yield number, slice(first, first + tokens), cache, context

    def _sequence(self, lane: MicroBatch, layer: Int, sequence: Int) -> tuple[Paged, Int]:
        stage, (kind, first_page) = self.stage, self._pages_of(layer)
        context = stage.load(stage.sequences[lane.micro, sequence, 2], 1, stage.config.max_context)
        pages, regions = stage.pages[lane.micro, kind, sequence], stage.plan.paging.regions
        return Paged(stage.resident.cache, pages, first_page, self._value_width, regions), context

    def _pages_of(self, layer: Int) -> tuple[Int, Int]:
        stage, windowed = self.stage, self.stage.shape.windowed
        firsts = stage.plan.paging.first_pages(windowed)[:-1]
        return stage.by_layer(windowed, layer), stage.by_layer(firsts, layer)


class GroupedAttention(CachedAttention):
    def __init__(self, stage: LayerContext, sender: Sender | None) -> None:
        super().__init__(stage, sender, stage.config.head_dim)
        rows, heads, width = stage.most.rows, stage.shape.heads, stage.config.head_dim
        self._projected = stage.buffer("qkv", rows, heads + 2 * stage.shape.kv_heads, width)
        self._queries = stage.buffer("queries", rows, heads, width)
        self._attended = stage.buffer("attended", rows, heads, width)

    def begin(self, lane: MicroBatch, layer: Int) -> None:
        stage, config, rows = self.stage, self.stage.config, lane.rows
        projected = self._projected[:rows]
        stage.apply("qkv", lane, layer, layer, lane.normed, flat(projected))
        heads, keys_end = stage.shape.heads, stage.shape.heads + stage.shape.kv_heads
        parts = [projected[:, :heads], projected[:, heads:keys_end], projected[:, keys_end:]]
        positions = stage.positions[lane.micro, :rows, None, None]
        outputs = [self._queries[:rows], self.entries[:rows]]
        vectors = self.vectors(layer, "q norm", "k norm")

        def entries(key: Value, value: Value) -> Value:
            return key.join(value).reshape(*key.shape[:2], *config.kv_entry)

        def of_both(
            position: Value, query: Value, key: Value, value: Value, *shared: Value
        ) -> tuple[Value, ...]:
            query, key = self._prepared({0: query, 1: key}, position, shared)
            return query, entries(key, value)

        def of_queries(position: Value, query: Value, *shared: Value) -> Value:
            return self._prepared({0: query}, position, shared)[0]

        def of_keys(position: Value, key: Value, value: Value, *shared: Value) -> Value:
            return entries(self._prepared({1: key}, position, shared)[0], value)

        def by_heads(program: Callable[..., Value], inputs: list[Tensor], out: Tensor) -> None:
            def operands(some: slice) -> Operands:
                return [positions, *(each[:, some] for each in inputs)], [out[:, some]]

            map_pieces(stage.space, program, high(out.shape[1]), operands, vectors, launches=False)

        with stage.operation("rotary", lane, layer):
            if holds_a_row(stage.space, [positions, *parts], outputs, vectors):
                map_rows(stage.space, of_both, [positions, *parts], outputs, vectors)
            else:
                stage.space.cut_finer("one token's queries, keys and values")
                stage.space.launch(projected)
                by_heads(of_queries, parts[:1], outputs[0])
                by_heads(of_keys, parts[1:], outputs[1])
        self.store(lane, layer)

    def _prepared(
        self, heads: dict[int, Value], position: Value, shared: Sequence[Value]
    ) -> list[Value]:
        """Normed and rotated. `heads` has queries at 0, keys at 1, or both."""
        config = self.stage.config
        vectors = iter(shared[bool(config.rotary_dim) :])
        for n, norm in enumerate(config.head_norms):
            own = next(vectors) if norm.tensors else None
            if n in heads:
                heads[n] = apply_norm(norm, heads[n], own)
        if not config.rotary_dim:
            return list(heads.values())
        rotate = Rotation(position, shared[0], config.rope.gain)
        return [self._rotated(rotate, each) for each in heads.values()]

    def _rotated(self, rotate: Rotation, heads: Value) -> Value:
        config = self.stage.config
        if config.rotary_dim == config.head_dim:
            return rotate(heads, config.rope.interleaved)
        turned = rotate(heads.columns(0, config.rotary_dim), config.rope.interleaved)
        return turned.join(heads.columns(config.rotary_dim, config.head_dim))

    def attend(self, lane: MicroBatch, layer: Int) -> Tensor:
        stage, queries, out = self.stage, self._queries, self._attended
        with stage.operation("attention", lane, layer):
            if stage.most.decodes:
                self.decode(lane, layer, queries, out)
            for number, rows, cache, context in self.prefills(lane, layer):
                operands = (queries[rows], cache, context, out[rows])
                prefill_attention(stage.space, self.attention(layer), *operands, sequence=number)
        return out[: lane.rows]


def flat(by_head: Tensor) -> Tensor:
    return by_head.reshape(by_head.shape[0], by_head.shape[1] * by_head.shape[2])
