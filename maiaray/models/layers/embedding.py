"""How rows enter a pipeline stage: as embedded tokens in the first, and else as activations."""

from maiaray.kernels.rows import map_rows
from maiaray.kernels.vocabulary import copy_rows
from maiaray.kernels.workspace import Picked
from maiaray.lang import Int, Tensor, high
from maiaray.models.layers.block import Piece, Stack
from maiaray.models.layers.residual import Residual
from maiaray.models.parallel.sharding import Shard
from maiaray.models.spec.model import EMBEDDING, POSITION_TABLE
from maiaray.models.stage.context import STAGE_CHANNEL, LayerContext, MicroBatch

TOKENS = "tokens"
"""The host writes them for each micro-batch."""
STAGE_RECEIVE = "stage receive"


def embedding_stacks(shard: Shard) -> dict[str, Stack]:
    """A chip has a share of each table's rows."""
    return {
        name: Stack.of(Piece.of(source, shard.part(source.shape[0])), multiplied=False)
        for name, source in shard.config.end_sources().items()
        if name in (EMBEDDING, POSITION_TABLE)
    }


class Entrance:
    def __init__(self, stage: LayerContext) -> None:
        self._stage = stage
        self._tokens = stage.table(TOKENS, stage.most.rows) if stage.shape.first else None

    def enter(self, stream: Residual) -> None:
        """The first stage's rows are partial sums, since each chip has some of the vocabulary."""
        stage, kernel, batch = self._stage, self._stage.kernel, stream.batch
        if self._tokens:
            tokens = self._tokens[batch.micro, : batch.rows]
            rows = Picked(stage.resident.matrix(EMBEDDING, 0), tokens, first_token(stage))
            with kernel.operation("embedding", batch.micro):
                if stage.config.positions:
                    self._add_positions(rows, batch)
                else:
                    copy_rows(stage.space, rows, batch.partial[: batch.rows])
            stream.start(None)
            return
        arriving = passing_rows(stage, "arriving rows", stream)
        with stage.when(stream.rows > 0), kernel.operation(STAGE_RECEIVE, batch.micro):
            network = kernel.device.network[STAGE_CHANNEL]
            network.receive(arriving, kernel.rank - stage.layout.stride("stage"))
        stream.start(arriving)

    def _add_positions(self, rows: Picked, batch: MicroBatch) -> None:
        """The table is dealt out like the vocabulary. The embedding's gain is not for it."""
        stage, share = self._stage, 1 / self._stage.config.embedding_gain
        first = stage.place.tp * stage.config.positions // stage.layout.tp
        table = stage.resident.matrix(POSITION_TABLE, 0)
        places = Picked(table, stage.positions[batch.micro, : batch.rows], first)
        out = batch.partial[: batch.rows]
        map_rows(stage.space, lambda token, place: token + place * share, [rows, places], [out])


def passing_rows(stage: LayerContext, name: str, stream: Residual) -> Tensor:
    """The residual stream goes from stage to stage in BF16."""
    return stage.buffer(name, *map(high, stream.total.shape))[: stream.rows]


def first_token(stage: LayerContext) -> Int:
    return stage.place.tp * stage.config.vocabulary // stage.layout.tp
