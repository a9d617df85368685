"""A mixture of experts. The routers' counts steer which weights move and which rows travel.

The chips of an attention group all hold its rows. Each takes the choices that fall on its rail: the
experts of the chips that have its place in their groups. The all-reduce then adds the rails up.
"""

from collections.abc import Iterator
from typing import NamedTuple

from maiaray.kernels.routing import Routes, combine, route
from maiaray.lang import Int, Tensor, ceil_div, fp32, high, int32, round_up
from maiaray.models.layers.context import Block, LayerContext, MicroBatch
from maiaray.models.layers.mlp import FeedForward
from maiaray.models.layers.token_dispatcher import TokenDispatcher

CHOICES = "expert choices"
SENT_COUNTS, SENT_STARTS = "chosen counts", "chosen starts"
ARRIVALS, TAKEN_COUNTS, TAKEN_STARTS = "arrivals", "arrived counts", "arrived starts"
"""By micro-batch and sparse layer. Without values, the host writes what the chips would have."""

DISPATCH, RETURN = "dispatch", "return"

_HEADROOM = 1.5
"""An expert's multiply is tiled for this many times the mean rows. More take further passes."""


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
        layers, own, experts = sum(stage.shape.sparse), stage.shape.experts, stage.config.experts
        shapes = {
            SENT_COUNTS: (experts.count,),
            SENT_STARTS: (experts.count + 1,),
            ARRIVALS: (stage.layout.members, own + 1),
            TAKEN_COUNTS: (own,),
            TAKEN_STARTS: (own + 1,),
        }
        return cls(
            stage.table(CHOICES, layers, stage.most.rows, experts.router.chosen),
            *(stage.table(name, layers, *shape, control=True) for name, shape in shapes.items()),
        )


class MixtureOfExperts(Block):
    def __init__(self, stage: LayerContext, tables: ExpertTables) -> None:
        assert stage.config.experts
        self._stage, self._tables, self._experts = stage, tables, stage.config.experts
        rows, chosen, width = stage.most.rows, self._experts.router.chosen, stage.config.width
        self._scores = stage.buffer("router scores", rows, self._experts.count, dtype=fp32)
        self._gates = stage.buffer("gates", rows, chosen, dtype=fp32)
        self._slots = stage.buffer("slots of choices", rows, chosen, dtype=int32)
        self._tokens = stage.buffer("rows of choices", rows, chosen, dtype=int32)
        self._order = stage.buffer("rows by expert", rows * chosen, dtype=int32)
        self._sorted = stage.buffer("tokens by expert", rows * chosen, width)
        """Their answers come back to the same places."""
        self._shared = None
        if "shared down" in stage.resident.holdings:
            self._shared = FeedForward(stage, shared=True), stage.buffer("shared sums", rows, width)
        self.exchanges = stage.layout.members > 1
        self._exchange = TokenDispatcher(stage, self._sorted) if self.exchanges else None

    def begin(self, lane: MicroBatch, layer: Int) -> None:
        stage, routes, dma = self._stage, self._routes(lane, layer), self._stage.kernel.device.dma
        index, scores = stage.among(stage.shape.sparse, layer), self._scores[: lane.rows]
        stage.apply("router", lane, layer, index, lane.normed, scores)
        # A group without rows keeps the counts that the host cleared, and still serves the others.
        with stage.when(lane.rows > 0), stage.operation("route", lane, layer):
            shift = stage.resident.vector("router shift", index)
            route(stage.space, self._experts.router, scores, shift, routes)
        with stage.operation("sort", lane, layer):
            count, rail = routes.slots.size, slice(*self._rail(routes))
            dma.scatter(routes.tokens.reshape(count), routes.slots.reshape(count), self._order)
            dma.gather(lane.normed, self._order[rail], self._sorted[rail])
        if self._exchange:
            with stage.operation(DISPATCH, lane, layer):
                self._exchange.dispatch(routes.starts, self._own(lane, layer).arrivals)
        if self._shared:
            self._shared[0].begin(lane, layer)
            self._shared[0].finish(lane, layer, self._shared[1])

    def work(self, lane: MicroBatch, layer: Int) -> None:
        stage, own = self._stage, self._own(lane, layer)
        if not self._exchange:
            first = (
                stage.layout.expert_block(0, stage.place.shard)
                * self._experts.count
                // stage.layout.ep
            )
            self._run(lane, layer, self._sorted, own.counts[first:], own.starts[first:])
            return
        with stage.operation("regroup", lane, layer):
            rows = self._exchange.regroup(own.arrivals, own.taken_counts, own.taken_starts)
        self._run(lane, layer, rows, own.taken_counts, own.taken_starts)
        with stage.operation(RETURN, lane, layer):
            self._exchange.give_back(own.starts, own.arrivals, own.taken_starts)

    def finish(self, lane: MicroBatch, layer: Int) -> None:
        stage, routes = self._stage, self._routes(lane, layer)
        others = [self._shared[1][: lane.rows]] if self._shared else []
        with stage.operation("combine", lane, layer):
            rail = self._rail(routes) if self._has_rails() else None
            combine(stage.space, self._sorted, routes, rail, others, lane.partial[: lane.rows])

    def _run(
        self, lane: MicroBatch, layer: Int, rows: Tensor, counts: Tensor, starts: Tensor
    ) -> None:
        """Replace this chip's experts' rows with their answers."""
        stage, experts, room = self._stage, self._experts, high(rows.shape[0])
        own, width = stage.shape.experts, stage.resident.holdings["expert down"].columns
        both, gated = (
            stage.buffer("experts' gate and up", room, 2 * width),
            stage.buffer("experts' gated", room, width),
        )
        tokens = stage.most.rows * stage.layout.members
        mean = ceil_div(tokens * experts.router.chosen, experts.count)
        likely = round_up(int(mean * _HEADROOM), stage.kernel.system.tensor.rows)

        cluster, parts = stage.kernel.cluster, stage.resident.holdings["expert down"].parts
        # Many experts with few rows wait only for HBM, which two clusters can keep busy.
        alone = parts == 1 and own >= cluster.count and likely <= stage.kernel.system.tensor.rows
        start, stride = (cluster.index, cluster.count) if alone else (0, 1)

        def each_expert() -> Iterator[tuple[Int, slice]]:
            for turn in stage.kernel.loop(ceil_div(own - start, stride)):
                expert = start + turn * stride
                count = stage.kernel.load(counts[expert], 0, tokens)
                with stage.when(count > 0):
                    first = stage.kernel.load(starts[expert], 0, room)
                    index = stage.among(stage.shape.sparse, layer) * own + expert
                    yield index, slice(first, first + count)

        def apply(name: str, source: Tensor, target: Tensor) -> None:
            with stage.operation(name, lane, layer):
                for index, theirs in each_expert():
                    operands = (name, index, source[theirs], target[theirs])
                    stage.resident.apply(stage.space, *operands, likely_rows=likely, alone=alone)

        apply("expert gate and up", rows, both)
        with stage.operation(
            "expert gate" if stage.config.activation else "expert swiglu", lane, layer
        ):
            used = slice(*(stage.kernel.load(starts[at], 0, room) for at in (0, own)))
            stage.gate(both[used, :width], both[used, width:], gated[used], experts.clamp)
        apply("expert down", gated, rows)

    def _own(self, lane: MicroBatch, layer: Int) -> ExpertTables:
        index = self._stage.among(self._stage.shape.sparse, layer)
        return ExpertTables(*(table[lane.micro, index] for table in self._tables))

    def _routes(self, lane: MicroBatch, layer: Int) -> Routes:
        own = self._own(lane, layer)
        by_row = (own.choices, self._gates, self._slots, self._tokens)
        choices, gates, slots, tokens = (each[: lane.rows] for each in by_row)
        return Routes(choices, gates, slots, tokens, own.counts, own.starts)

    def _has_rails(self) -> bool:
        return self._stage.layout.members < self._stage.layout.ep

    def _rail(self, routes: Routes) -> tuple[Int, Int]:
        """The slots that this chip answers for."""
        stage, layout = self._stage, self._stage.layout
        if not self._has_rails():
            return 0, routes.slots.size
        block = layout.expert_block(0, stage.place.shard)
        edges = (
            each * self._experts.count // layout.ep for each in (block, block + layout.members)
        )
        first, end = (
            stage.kernel.load(routes.starts[at], 0, high(routes.slots.size)) for at in edges
        )
        return first, end
