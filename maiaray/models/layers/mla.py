"""Latent attention: the cache holds one short vector a token, from which all heads' KV follow.

A prefill expands its context into keys and values. A decode would spend most of its time on that,
so it turns its queries into the latent space instead, and its results back.
"""

from maiaray.kernels.attention import Attention, HeadGroups, prefill_attention
from maiaray.kernels.caches import Contiguous, Paged
from maiaray.kernels.heads import multiply_heads
from maiaray.kernels.multiply import multiply
from maiaray.kernels.pointwise import Rotation, rms_normed
from maiaray.kernels.rows import Operands, map_pieces, map_rows
from maiaray.kernels.softmax import Scoring
from maiaray.kernels.workspace import Picked
from maiaray.lang import Int, Tensor, Value, ceil_div, high, minimum
from maiaray.models.layers.attention import CachedAttention, flat
from maiaray.models.layers.context import LayerContext, MicroBatch
from maiaray.models.layers.kv_transfer import Sender
from maiaray.models.layers.weight_layout import KV_UP

_EPSILON = 1e-6
"""Of the two inner norms, whatever the config says of the others."""


class LatentAttention(CachedAttention):
    def __init__(self, stage: LayerContext, sender: Sender | None) -> None:
        assert stage.config.latent
        self._latent = latent = stage.config.latent
        super().__init__(stage, sender, latent.kv_rank)
        rows, heads, entry = stage.most.rows, stage.shape.heads, stage.config.kv_entry[1]
        head = (rows, heads, latent.plain_dim + stage.config.head_dim)
        self._projected = stage.buffer("qkv", rows, stage.resident.holdings["qkv"].rows)
        self._unrotated = (
            self._projected[:, :-entry].reshape(*head) if not latent.query_rank else None
        )
        self._queries = stage.buffer("queries", *head)
        self._attended = stage.buffer("attended", rows, heads, latent.value_dim)

    def begin(self, lane: MicroBatch, layer: Int) -> None:
        stage, latent, config, rows = self.stage, self._latent, self.stage.config, lane.rows
        entry, rank, plain = config.kv_entry[1], latent.kv_rank, latent.plain_dim
        positions = stage.positions[lane.micro, :rows, None]
        stage.apply("qkv", lane, layer, layer, lane.normed, self._projected[:rows])

        def cached(position: Value, kv: Value, speeds: Value, gain: Value) -> Value:
            rotate = Rotation(position, speeds, config.rope.gain)
            rotated = rotate(kv.columns(rank, entry), config.rope.interleaved)
            return rms_normed(kv.columns(0, rank), gain, _EPSILON).join(rotated)

        def query(position: Value, heads: Value, speeds: Value) -> Value:
            rotate = Rotation(position, speeds, config.rope.gain)
            rotated = rotate(heads.columns(plain, plain + config.head_dim), config.rope.interleaved)
            return heads.columns(0, plain).join(rotated)

        inputs = [positions, self._projected[:rows, -entry:]]
        outputs, gains = [self.entries[:rows, 0, 0]], self.vectors(layer, "k norm", "q norm")
        if self._unrotated:
            unrotated = self._unrotated[:rows]
            with stage.operation("latent norm", lane, layer):
                map_rows(stage.space, cached, inputs, outputs, gains)
        else:
            short = stage.buffer("latent queries", stage.most.rows, latent.query_rank or 0)[:rows]
            unrotated = stage.buffer("unrotated", *map(high, self._queries.shape))[:rows]
            with stage.operation("latent norm", lane, layer):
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
            stage.apply("q up", lane, layer, layer, short, flat(unrotated))
        self.store(lane, layer)
        with stage.operation("rotary", lane, layer):
            map_pieces(
                stage.space,
                query,
                stage.shape.heads,
                lambda some: (
                    [positions[..., None], unrotated[:, some]],
                    [self._queries[:rows, some]],
                ),
                gains[:1],
            )

    def attend(self, lane: MicroBatch, layer: Int) -> Tensor:
        stage = self.stage
        expansion = stage.resident.matrix(KV_UP, layer)
        if stage.most.decodes:
            with stage.when(lane.decodes > 0):
                self._decode_absorbed(lane, layer, expansion)
        with stage.operation("attention", lane, layer):
            for number, rows, cache, context in self.prefills(lane, layer):
                with stage.operation(KV_UP, lane, layer):
                    keys = self._expanded(cache, context, expansion)
                groups = [HeadGroups(0, 0, stage.shape.heads, 1)]
                attention = Attention(groups, keys.entry, Scoring(stage.config.score_scale))
                operands = (self._queries[rows], keys, context, self._attended[rows])
                prefill_attention(stage.space, attention, *operands, sequence=number)
        return self._attended[: lane.rows]

    def _decode_absorbed(self, lane: MicroBatch, layer: Int, expansion: Tensor) -> None:
        stage, rank, plain = self.stage, self._latent.kv_rank, self._latent.plain_dim
        most, heads, rows = stage.most.decodes, stage.shape.heads, slice(lane.decodes)
        by_head = expansion.reshape(heads, plain + self._latent.value_dim, rank)
        absorbed = stage.buffer("absorbed queries", most, heads, stage.config.kv_entry[1])[rows]
        mixed, queries = (
            stage.buffer("attended latents", most, heads, rank)[rows],
            self._queries[rows],
        )
        with stage.operation("k up", lane, layer):
            stage.kernel.device.dma.copy(queries[..., plain:], absorbed[..., rank:])
            operands = (queries[..., :plain], by_head[:, :plain], absorbed[..., :rank])
            multiply_heads(stage.space, *operands, transposed=False)
        with stage.operation("attention", lane, layer):
            self.decode(lane, layer, absorbed, mixed)
        with stage.operation("v up", lane, layer):
            operands = (mixed, by_head[:, plain:], self._attended[rows])
            multiply_heads(stage.space, *operands, transposed=True)

    def _expanded(self, cache: Paged, context: Int, expansion: Tensor) -> Contiguous:
        stage, rank, plain = self.stage, self._latent.kv_rank, self._latent.plain_dim
        size, entry, most = (
            stage.plan.paging.page_tokens,
            stage.config.kv_entry[1],
            stage.step.expanded,
        )
        pages = stage.buffer("latent context", ceil_div(most, size), size, entry)
        count = minimum(ceil_div(context, size), pages.shape[0])
        own = cache.pages[:count]

        def copied(tokens: slice) -> Operands:
            picked = Picked(cache.pool[:, tokens, 0, 0], own, -cache.first_page)
            return [picked], [pages[: own.shape[0], tokens]]

        map_pieces(stage.space, lambda page: page, size, copied)
        latents = pages.reshape(high(pages.shape[0]) * size, entry)[:most][:context]
        both = stage.buffer("expanded KV", most, stage.shape.heads, plain + self._latent.value_dim)
        multiply(stage.space, latents[:, :rank], expansion, flat(both[:context]))
        by_head = both.permute(1, 0, 2)
        return Contiguous(by_head[..., :plain], by_head[..., plain:], latents[:, rank:])
