"""A mixture of experts. The routers' counts steer which weights move and which rows travel.

A data-parallel rank's chips all hold its rows. Each takes the choices that fall on its rail: the
experts of the chips that have its place in their ranks. The all-reduce then adds the rails up.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from maiaray.kernels.multiply import Activation
from maiaray.kernels.routing import Copies, Router, Routes, combine, route
from maiaray.kernels.rows import map_elements
from maiaray.lang import Int, Tensor, bf16, ceil_div, fp32, high, int32, round_up
from maiaray.models.layers.block import BlockKind, BlockProgram, Part, Piece, Stack, Variant
from maiaray.models.layers.mlp import Mlp, Widening
from maiaray.models.layers.token_dispatcher import TokenDispatcher, first_expert
from maiaray.models.parallel.sharding import Shard
from maiaray.models.spec.layer import ExpertSpec
from maiaray.models.spec.tensors import Linear, Source, spelt
from maiaray.models.stage.context import LayerContext, MicroBatch

CHOICES = "expert choices"
SENT_COUNTS, SENT_STARTS = "chosen counts", "chosen starts"
ARRIVALS, TAKEN_COUNTS, TAKEN_STARTS = "arrivals", "arrived counts", "arrived starts"
"""By micro-batch and routed layer. Without values, the host writes what the chips would have."""

DISPATCH, RETURN = "dispatch", "return"
_COPIES = "expert copies"

_HEADROOM = 1.5
"""An expert's multiply is tiled for this many times the mean rows. More take further passes."""


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(BlockKind):
    count: int
    routing: Router
    router: Linear
    expert: Mlp
    shared: Mlp | None = None
    """The expert that every token takes."""
    shift: str | None = None
    """A tensor that is added to the scores to choose the experts, but not to weigh them."""

    @property
    def most_shards(self) -> int:
        return self.expert.width

    @property
    def experts(self) -> ExpertSpec:
        return ExpertSpec(self.count, self.routing)

    def dense(self) -> Mlp:
        own = Mlp.named(self.expert.width)
        return replace(own, before=self.before, after=self.after, activation=self.expert.activation)

    def tensors(self, width: int, layer: int) -> dict[str, Source]:
        sources = {"router": self.router.source(self.count, width, layer, "unquantised")}
        if self.shift:
            sources["router shift"] = Source(spelt(self.shift, layer), (self.count,), "constant")
        return sources | (self.shared.tensors(width, layer) if self.shared else {})

    def expert_tensors(self, width: int, layer: int, expert: int) -> dict[str, Source]:
        return self.expert.tensors(width, layer, (expert, self.count))

    def stacks(self, shard: Shard, layers: Sequence[int]) -> dict[str, Stack]:
        width, own = shard.config.width, len(shard.physical)

        def pieces(parts: Sequence[Part], index: int) -> list[Piece]:
            layer = layers[index // own]
            sources = self.expert_tensors(width, layer, shard.experts(layer)[index % own])
            return [Piece.of(sources[key], rows, columns) for key, rows, columns in parts]

        def copies(index: int) -> list[Piece]:
            shape = (2 * self.count + shard.placement.physical,)
            compute = partial(shard.placement.table, layers[index])
            return [Piece.of(Source("", shape, "constant", compute=compute))]

        found = {
            key: self.stack(shard, layers, (key, None, None))
            for key in ["router", *["router shift"] * bool(self.shift)]
        }
        found |= {_COPIES: Stack(len(layers), copies)} if shard.placement.redundant else {}
        found |= self.shared.stacks(shard, layers) if self.shared else {}
        inner = shard.columns(self.expert.width, True)
        return found | self.expert.cut(
            inner, lambda *parts: Stack(len(layers) * own, partial(pieces, parts))
        )

    def program(self, stage: LayerContext, variant: Variant) -> BlockProgram:
        return ExpertsProgram(self, stage, variant)


class ExpertTables(NamedTuple):
    choices: Tensor
    counts: Tensor
    starts: Tensor
    arrivals: Tensor
    taken_counts: Tensor
    taken_starts: Tensor

    @classmethod
    def of(cls, stage: LayerContext) -> "ExpertTables":
        assert stage.config.experts
        own, experts = stage.shape.experts, stage.config.experts
        layers = sum(bool(each.experts) for each in stage.shape.layers)
        shapes = {
            SENT_COUNTS: (stage.plan.placement.physical,),
            SENT_STARTS: (stage.plan.placement.physical + 1,),
            ARRIVALS: (stage.layout.dp, own + 1),
            TAKEN_COUNTS: (own,),
            TAKEN_STARTS: (own + 1,),
        }
        return cls(
            stage.table(CHOICES, layers, stage.most.rows, experts.router.chosen),
            *(stage.table(name, layers, *shape, control=True) for name, shape in shapes.items()),
        )


class ExpertsProgram(BlockProgram):
    def __init__(self, spec: MixtureOfExperts, stage: LayerContext, variant: Variant) -> None:
        super().__init__(stage, variant)
        self._spec, self._tables = spec, ExpertTables.of(stage)
        self._routed = [bool(each.experts) for each in stage.shape.layers]
        rows, chosen, width = stage.most.rows, spec.routing.chosen, stage.config.width
        self._scores = stage.buffer("router scores", rows, spec.count, dtype=fp32)
        self._gates = stage.buffer("gates", rows, chosen, dtype=fp32)
        self._slots = stage.buffer("slots of choices", rows, chosen, dtype=int32)
        self._tokens = stage.buffer("rows of choices", rows, chosen, dtype=int32)
        self._order = stage.buffer("rows by expert", rows * chosen, dtype=int32)
        self._sorted = stage.buffer("tokens by expert", rows * chosen, width)
        """Their answers come back to the same places."""
        self._shared = None
        if spec.shared:
            self._shared = (
                spec.shared.program(stage, variant),
                stage.buffer("shared sums", rows, width),
            )
        self.exchanges, self._has_rails = stage.layout.dp > 1, stage.layout.dp < stage.layout.ep
        self._dispatcher = self._narrow = None
        self._sent = self._sorted
        if self.exchanges:
            dtype = self.operand_format(spec.expert.widening)
            if dtype is not bf16 and width >= dtype.group:
                self._narrow = stage.buffer("narrow tokens", rows, width, dtype=dtype)
                self._sent = self._sorted.view(dtype, width)
            self._dispatcher = TokenDispatcher(stage, self._sorted, self._sent.dtype)

    def begin(self, batch: MicroBatch, layer: Int) -> None:
        stage, routes, dma = self.stage, self._routes(batch, layer), self.stage.kernel.device.dma
        scores = self._scores[: batch.rows]
        self.apply("router", batch, layer, batch.normed, scores)
        tokens = self._narrow[: batch.rows] if self._narrow else batch.normed
        if self._narrow:
            with stage.operation("narrow tokens", batch, layer):
                map_elements(stage.space, lambda row: row, [batch.normed], [tokens])
        # A group without rows keeps the counts that the host cleared, and still serves the others.
        with stage.when(batch.rows > 0), stage.operation("route", batch, layer):
            shift, table = (self.vector(n, self.index(layer)) for n in ("router shift", _COPIES))
            copies = Copies(table, stage.place.dp) if table else None
            route(stage.space, self._spec.routing, scores, shift, routes, copies)
        with stage.operation("sort", batch, layer):
            count, rail = routes.slots.size, slice(*self._rail(routes))
            dma.scatter(routes.tokens.reshape(count), routes.slots.reshape(count), self._order)
            dma.gather(tokens, self._order[rail], self._sent[rail])
        if self._dispatcher:
            with stage.operation(DISPATCH, batch, layer):
                self._dispatcher.dispatch(routes.starts, self._own(batch, layer).arrivals)
        if self._shared:
            self._shared[0].begin(batch, layer)
            self._shared[0].finish(batch._replace(partial=self._shared[1]), layer)

    def work(self, batch: MicroBatch, layer: Int) -> None:
        stage, own = self.stage, self._own(batch, layer)
        if not self._dispatcher:
            first = first_expert(stage, 0)
            self._run(batch, layer, self._sorted, own.counts[first:], own.starts[first:])
            return
        with stage.operation("regroup", batch, layer):
            rows = self._dispatcher.regroup(own.arrivals, own.taken_counts, own.taken_starts)
        self._run(batch, layer, rows, own.taken_counts, own.taken_starts)
        with stage.operation(RETURN, batch, layer):
            self._dispatcher.give_back(own.starts, own.arrivals, own.taken_starts)

    def finish(self, batch: MicroBatch, layer: Int) -> None:
        stage, routes = self.stage, self._routes(batch, layer)
        others = [self._shared[1][: batch.rows]] if self._shared else []
        with stage.operation("combine", batch, layer):
            rail = self._rail(routes) if self._has_rails else None
            combine(stage.space, self._sorted, routes, rail, others, batch.partial[: batch.rows])

    def _run(
        self, batch: MicroBatch, layer: Int, rows: Tensor, counts: Tensor, starts: Tensor
    ) -> None:
        """Replace this chip's experts' rows with their answers."""
        stage, spec, capacity = self.stage, self._spec, high(rows.shape[0])
        own, widening = stage.shape.experts, Widening(spec.expert, self, capacity)
        most = stage.most.rows * stage.layout.dp
        mean = ceil_div(stage.step.pooled_rows * spec.routing.chosen, spec.count)
        likely = round_up(int(mean * _HEADROOM), stage.kernel.system.tensor.rows)

        cluster, parts = stage.kernel.cluster, self.layout("expert down").parts
        # Many experts with few rows wait only for HBM, which two clusters can keep busy.
        alone = parts == 1 and own >= cluster.count and likely <= stage.kernel.system.tensor.rows
        start, stride = (cluster.index, cluster.count) if alone else (0, 1)

        def each_expert() -> Iterator[tuple[Int, slice]]:
            for turn in stage.kernel.loop(ceil_div(own - start, stride)):
                expert = start + turn * stride
                count = stage.kernel.load(counts[expert], 0, most)
                with stage.when(count > 0):
                    first = stage.kernel.load(starts[expert], 0, capacity)
                    index = self.index(layer) * own + expert
                    yield index, slice(first, first + count)

        def apply(name: str, source: Tensor, out: Tensor, gate: Activation | None) -> None:
            with stage.operation(name, batch, layer):
                for index, theirs in each_expert():
                    operands = (
                        stage.space,
                        name + self.variant.suffix,
                        index,
                        source[theirs],
                        out[theirs],
                    )
                    stage.resident.apply(
                        *operands, likely_rows=likely, alone=alone, activation=gate
                    )

        def used() -> slice:
            return slice(*(stage.kernel.load(starts[at], 0, capacity) for at in (0, own)))

        tokens = rows.view(self._sent.dtype, stage.config.width)
        apply(spec.expert.widening, tokens, widening.product, widening.activation)
        widening.write_gate(batch, layer, used)
        apply("expert down", widening.out, rows, None)

    def _own(self, batch: MicroBatch, layer: Int) -> ExpertTables:
        index = self.stage.among(self._routed, layer)
        return ExpertTables(*(table[batch.micro, index] for table in self._tables))

    def _routes(self, batch: MicroBatch, layer: Int) -> Routes:
        own = self._own(batch, layer)
        by_row = (own.choices, self._gates, self._slots, self._tokens)
        choices, gates, slots, tokens = (each[: batch.rows] for each in by_row)
        return Routes(choices, gates, slots, tokens, own.counts, own.starts)

    def _rail(self, routes: Routes) -> tuple[Int, Int]:
        """The slots that this chip answers for."""
        stage, layout = self.stage, self.stage.layout
        if not self._has_rails:
            return 0, routes.slots.size
        edges = (first_expert(stage, 0, further) for further in (0, layout.dp))
        first, end = (
            stage.kernel.load(routes.starts[at], 0, high(routes.slots.size)) for at in edges
        )
        return first, end
