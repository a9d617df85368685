"""A lane's residual stream, into which each block's result is summed and from which it is normed.

Usually the sum is an all-reduce, and every chip of a group norms all rows. Its additions hold up
the tiles until the terms have come. So where two lanes are to overlap within a tray, each chip has
a share of the rows instead, and only plain messages go before and after its norm.
"""

from maiaray.kernels.pointwise import rms_norm
from maiaray.lang import Int, Tensor, fp32
from maiaray.models.blocks.stage import Lane, Stage
from maiaray.models.holdings import NORMS

NORM = "norm"
ALL_REDUCE, SCATTER, GATHER = "all-reduce", "scatter sums", "gather rows"


class Residual:
    """Norm `half` of a `layer` comes before that half of it. A half of 2 is the next layer's 0."""

    def __init__(self, stage: Stage, lane: Lane) -> None:
        self._stage, self.lane, self._shards = stage, lane, stage.row_shards
        shape = (stage.padded_rows // self._shards, stage.config.width)
        first = stage.place.shard % self._shards * shape[0]
        self.rows = lane.normed[first : first + shape[0]].shape[0]
        """This chip's."""
        self._totals = [stage.buffer("residual", *shape, dtype=fp32)[: self.rows] for _ in range(2)]
        self._sums, self._normed = lane.partial[None], lane.all_normed
        if stage.group:
            self._sums = stage.buffer("reduced sums", self._shards, *shape)
        if self._shards > 1:
            self._normed = stage.buffer("own normed rows", *shape)

    @property
    def total(self) -> Tensor:
        """Between layers."""
        return self._totals[0]

    def start(self, rows: Tensor | None) -> None:
        """From the stage before; or else from the embedding's partial sums."""
        if rows is None:
            self._exchange(0, 0)
        gain = 1 if rows else self._stage.config.embedding_gain
        self._norm(0, 0, [rows] if rows else self._terms(), None, gain)

    def begin_sum(self, layer: Int, half: int) -> None:
        """Other work may be written between this and `end_sum`, to run while messages travel."""
        self._exchange(layer, half)
        if self._shards > 1:
            self._add(layer, half)

    def end_sum(self, layer: Int, half: int) -> None:
        if self._shards == 1:
            self._add(layer, half)

    def _terms(self) -> list[Tensor]:
        return [self._sums[each, : self.rows] for each in range(self._shards)]

    def _exchange(self, layer: Int, half: int) -> None:
        stage, lane = self._stage, self.lane
        if stage.group:
            label = SCATTER if self._shards > 1 else ALL_REDUCE
            collective = stage.group.all_to_all if self._shards > 1 else stage.group.all_reduce
            with stage.when(lane.rows > 0), stage.operation(label, lane, layer, half):
                collective(lane.partial, self._sums)

    def _add(self, layer: Int, half: int) -> None:
        before = self._totals[1 - half % 2]
        self._norm(layer, half, self._terms(), before, self._stage.config.residual_gain)

    def _norm(
        self, layer: Int, half: int, terms: list[Tensor], before: Tensor | None, share: float
    ) -> None:
        stage, lane = self._stage, self.lane
        gain, results = (
            stage.resident.vector(NORMS, 2 * layer + half),
            (self._totals[half % 2], self._normed[: self.rows]),
        )
        assert gain is not None
        with stage.operation(NORM, lane, layer, half):
            epsilon = stage.config.norm_epsilon
            rms_norm(stage.space, terms, gain, epsilon, *results, residual=before, share=share)
        if stage.group and self._shards > 1:
            with stage.when(lane.rows > 0), stage.operation(GATHER, lane, layer, half):
                stage.group.all_gather(self._normed, lane.all_normed)
