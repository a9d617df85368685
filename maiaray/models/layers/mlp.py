"""The dense feed-forward block, which is also a shared expert."""

from maiaray.lang import Int, Tensor
from maiaray.models.layers.context import Block, LayerContext, MicroBatch


class FeedForward(Block):
    def __init__(self, stage: LayerContext, shared: bool = False) -> None:
        self._stage, self._prefix = stage, "shared " * shared
        self._width = stage.resident.holdings[f"{self._prefix}down"].columns
        self._both = None
        if stage.config.gated:
            self._both = stage.buffer("gate and up", stage.most.rows, 2 * self._width)
        self._gated = stage.buffer("gated", stage.most.rows, self._width)
        self._layers = [sparse == shared for sparse in stage.shape.sparse]

    def begin(self, lane: MicroBatch, layer: Int) -> None:
        stage, index = self._stage, self._stage.among(self._layers, layer)
        gated = self._gated[: lane.rows]
        if self._both is None:
            with stage.operation("up", lane, layer):
                stage.multiply("up", index, lane.normed, gated, stage.config.activation)
            return
        both, label = self._both[: lane.rows], "gate" if stage.config.activation else "swiglu"
        stage.apply(f"{self._prefix}gate and up", lane, layer, index, lane.normed, both)
        with stage.operation(self._prefix + label, lane, layer):
            stage.gate(both[:, : self._width], both[:, self._width :], gated)

    def finish(self, lane: MicroBatch, layer: Int, out: Tensor | None = None) -> None:
        stage, out = self._stage, (out or lane.partial)[: lane.rows]
        index = stage.among(self._layers, layer)
        stage.apply(f"{self._prefix}down", lane, layer, index, self._gated[: lane.rows], out)
