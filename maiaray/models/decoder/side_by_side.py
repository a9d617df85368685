"""Attention and a feed-forward block side by side, which share one sum over the group."""

from maiaray.kernels.rows import map_elements
from maiaray.lang import Int
from maiaray.models.layers.block import BlockProgram
from maiaray.models.stage.context import LayerContext, MicroBatch


class SideBySide(BlockProgram):
    def __init__(
        self, stage: LayerContext, first: BlockProgram, second: BlockProgram, inputs: int
    ) -> None:
        super().__init__(stage, first.variant)
        self._blocks, self._inputs = (first, second), inputs
        self.exchanges = first.exchanges or second.exchanges
        self._partials = [
            stage.buffer("branch sums", stage.padded_rows, stage.config.width) for _ in range(2)
        ]

    def begin(self, batch: MicroBatch, layer: Int) -> None:
        for block, own in self._each(batch):
            block.begin(own, layer)

    def work(self, batch: MicroBatch, layer: Int) -> None:
        for block, own in self._each(batch):
            block.work(own, layer)

    def finish(self, batch: MicroBatch, layer: Int) -> None:
        for block, own in self._each(batch):
            block.finish(own, layer)
        with self.stage.operation("add branches", batch, layer):
            terms = [each[: batch.rows] for each in self._partials]
            map_elements(self.stage.space, lambda a, b: a + b, terms, [batch.partial[: batch.rows]])

    def _each(self, batch: MicroBatch) -> list[tuple[BlockProgram, MicroBatch]]:
        inputs = (batch.normed, batch.all_normed[self._inputs - 1][: batch.rows])
        return [
            (block, batch._replace(normed=normed, partial=partial))
            for block, normed, partial in zip(self._blocks, inputs, self._partials, strict=True)
        ]
