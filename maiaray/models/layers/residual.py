"""A micro-batch's residual stream, to which each block's result is added, and which is then normed.

Usually the sum is an all-reduce, and every chip of a group norms all rows. Its additions hold up
the tiles until the terms have come. So where two micro-batches are to overlap within a tray, each
chip has a share of the rows instead, and only plain messages go before and after its norm.
"""

from collections.abc import Iterator, Sequence

from maiaray.lang import Int, Tensor, fp32
from maiaray.models.layers.norm import Addition, add_and_norm, junctions_of
from maiaray.models.stage.context import LayerContext, MicroBatch

NORM = "norm"
ALL_REDUCE, SCATTER, GATHER = "all-reduce", "scatter sums", "gather rows"


class Residual:
    """Norm `half` of a `layer` comes before that half of it. One past its last is the next's 0.

    A layer whose blocks are side by side has only one half.
    """

    def __init__(self, stage: LayerContext, batch: MicroBatch) -> None:
        self._stage, self.batch, self._shards = stage, batch, stage.row_shards
        shape = (stage.padded_rows // self._shards, stage.config.width)
        first = stage.place.tp % self._shards * shape[0]
        self.rows = batch.normed[first : first + shape[0]].shape[0]
        """This chip's."""
        self._totals = [stage.buffer("residual", *shape, dtype=fp32)[: self.rows] for _ in range(2)]
        self._halves = len(stage.shape.layers[0].sums)
        final = stage.config.final_norm if stage.shape.last else None
        self._junctions = junctions_of(stage.shape.layers, final)
        self._sums, self._normed = batch.partial[None], batch.all_normed
        if stage.group:
            self._sums = stage.buffer("reduced sums", self._shards, *shape)
        if self._shards > 1:
            self._normed = tuple(stage.buffer("own normed rows", *shape) for _ in batch.all_normed)

    @property
    def total(self) -> Tensor:
        """After the stage's last layer."""
        return self._totals[(len(self._junctions) - 1) % 2]

    def start(self, rows: Tensor | None) -> None:
        """From the stage before; or else from the embedding's partial sums."""
        if rows is None:
            self._exchange(0, 0)
        gain = 1 if rows else self._stage.config.embedding_gain
        self._norm(0, 0, Addition([rows] if rows else self._terms(), gain, None, self._totals[0]))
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
        stage, batch = self._stage, self.batch
        if stage.group:
            label = SCATTER if self._shards > 1 else ALL_REDUCE
            collective = "all_to_all" if self._shards > 1 else "all_reduce"
            with stage.when(batch.rows > 0), stage.operation(label, batch, layer, half):
                stage.collective(collective, batch.partial, self._sums)

    def _add(self, layer: Int, half: int) -> None:
        """The two totals take turns, since no kernel may write what it reads."""
        turn = half % 2 if self._halves == 2 else (layer + half) % 2
        for own in self._each(range(2), turn):
            totals = self._totals[1 - own], self._totals[own]
            self._norm(
                layer, half, Addition(self._terms(), self._stage.config.residual_gain, *totals)
            )
        self._gather(layer, half)

    def _norm(self, layer: Int, half: int, addition: Addition) -> None:
        stage, number = self._stage, self._halves * layer + half
        possible = self._junctions[half :: self._halves][: len(stage.shape.layers)]
        if isinstance(number, int):
            possible = [self._junctions[number]]
        if addition.residual and not half and possible[0] is self._junctions[0]:
            # No sum comes before the first layer, so this turn is skipped, and any form will do.
            possible[0] = self._junctions[self._halves]._replace(before=possible[0].before)
        forms = [each.form for each in possible]
        firsts = [forms.index(each) for each in forms]
        outs = [each[: self.rows] for each in self._normed]
        choice = stage.lookup(firsts, layer) if any(firsts) else 0
        for first in self._each(sorted(set(firsts)), choice):
            with stage.operation(NORM, self.batch, layer, half):
                add_and_norm(stage, possible[first], number, addition, outs)

    def _gather(self, layer: Int, half: int) -> None:
        stage, batch = self._stage, self.batch
        if self._shards > 1:
            with stage.when(batch.rows > 0), stage.operation(GATHER, batch, layer, half):
                for own, gathered in zip(self._normed, batch.all_normed, strict=True):
                    stage.collective("all_gather", own, gathered)

    def _each(self, values: Sequence[int], choice: Int) -> Iterator[int]:
        """Each of the `values` that it can be, with the condition that it is."""
        for value in [int(choice)] if isinstance(choice, int) else values:
            with self._stage.when(choice == value):
                yield value
