"""Attention and a feed-forward block side by side, which share one sum over the group."""

from maiaray.kernels.rows import map_elements
from maiaray.lang import Int
from maiaray.models.layers.context import Block, LayerContext, MicroBatch


class SideBySide(Block):
    def __init__(self, stage: LayerContext, first: Block, second: Block) -> None:
        self._stage, self._blocks = stage, (first, second)
        self.exchanges = first.exchanges or second.exchanges
        self._partials = [
            stage.buffer("branch sums", stage.padded_rows, stage.config.width) for _ in range(2)
        ]

    def begin(self, lane: MicroBatch, layer: Int) -> None:
        for block, own in self._lanes(lane):
            block.begin(own, layer)

    def work(self, lane: MicroBatch, layer: Int) -> None:
        for block, own in self._lanes(lane):
            block.work(own, layer)

    def finish(self, lane: MicroBatch, layer: Int) -> None:
        for block, own in self._lanes(lane):
            block.finish(own, layer)
        with self._stage.operation("add branches", lane, layer):
            terms = [each[: lane.rows] for each in self._partials]
            map_elements(self._stage.space, lambda a, b: a + b, terms, [lane.partial[: lane.rows]])

    def _lanes(self, lane: MicroBatch) -> list[tuple[Block, MicroBatch]]:
        inputs = (lane.normed, lane.all_normed[-1][: lane.rows])
        return [
            (block, lane._replace(normed=normed, partial=partial))
            for block, normed, partial in zip(self._blocks, inputs, self._partials, strict=True)
        ]
