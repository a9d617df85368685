"""A lane's residual stream, into which each block's result is summed and from which it is normed.

Usually the sum is an all-reduce, and every chip of a group norms all rows. Its additions hold up
the tiles until the terms have come. So where two lanes are to overlap within a tray, each chip has
a share of the rows instead, and only plain messages go before and after its norm.
"""

from collections.abc import Iterator

from maiaray.lang import Int, Tensor, fp32
from maiaray.models.layers.context import LayerContext, MicroBatch
from maiaray.models.layers.norm import Addition, add_and_norm
from maiaray.models.spec.layer import Norm, inputs_of

NORM = "norm"
ALL_REDUCE, SCATTER, GATHER = "all-reduce", "scatter sums", "gather rows"


class Residual:
    """Norm `half` of a `layer` comes before that half of it. One past its last is the next's 0.

    A layer whose blocks are side by side has only one half.
    """

    def __init__(self, stage: LayerContext, lane: MicroBatch) -> None:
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
            self._normed = tuple(stage.buffer("own normed rows", *shape) for _ in lane.all_normed)

    @property
    def total(self) -> Tensor:
        """After the stage's last layer."""
        return self._totals[len(self._stage.config.layer) * len(self._stage.shape.sparse) % 2]

    def start(self, rows: Tensor | None) -> None:
        """From the stage before; or else from the embedding's partial sums."""
        if rows is None:
            self._exchange(0, 0)
        gain = 1 if rows else self._stage.config.embedding_gain
        self._norm(
            0, 0, Addition([rows] if rows else self._terms(), None, gain, None, self._totals[0])
        )
        self._gather(0, 0)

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
            collective = "all_to_all" if self._shards > 1 else "all_reduce"
            with stage.when(lane.rows > 0), stage.operation(label, lane, layer, half):
                stage.collective(collective, lane.partial, self._sums)

    def _add(self, layer: Int, half: int) -> None:
        """The two totals take turns, since no kernel may write what it reads."""
        config = self._stage.config
        after = config.layer[half - 1][0].after
        turn = half % 2 if len(config.layer) == 2 else (layer + half) % 2
        for own in self._either(turn):
            totals = self._totals[1 - own], self._totals[own]
            self._norm(layer, half, Addition(self._terms(), after, config.residual_gain, *totals))
        self._gather(layer, half)

    def _norm(self, layer: Int, half: int, addition: Addition) -> None:
        stage, config, sums = self._stage, self._stage.config, len(self._stage.config.layer)
        usual, number = inputs_of(config.layer[half % sums]), sums * layer + half
        final: Int = 0
        if stage.shape.last and not half % sums and not _alike(usual, config.final_norm):
            final = number == sums * len(stage.shape.sparse)
        outs = [each[: self.rows] for each in self._normed]
        for is_final in self._either(final):
            with stage.operation(NORM, self.lane, layer, half):
                add_and_norm(
                    stage, addition, number, [config.final_norm] if is_final else usual, outs
                )

    def _gather(self, layer: Int, half: int) -> None:
        stage, lane = self._stage, self.lane
        if self._shards > 1:
            with stage.when(lane.rows > 0), stage.operation(GATHER, lane, layer, half):
                for own, gathered in zip(self._normed, lane.all_normed, strict=True):
                    stage.collective("all_gather", own, gathered)

    def _either(self, choice: Int) -> Iterator[int]:
        """Each of 0 and 1 that it can be, with the condition that it is."""
        for value in [int(choice)] if isinstance(choice, int) else range(2):
            with self._stage.when(choice == value):
                yield value


def _alike(norms: list[Norm | None], other: Norm) -> bool:
    """Whether one instruction serves both."""
    forms = [each and (each.function, len(each.tensors)) for each in norms]
    return forms == [(other.function, len(other.tensors))]
