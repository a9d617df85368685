"""How rows enter a stage and leave it: as tokens at the model's ends, and else as activations."""

from maiaray.kernels.rows import map_elements, map_rows
from maiaray.kernels.vocabulary import best_of_logits, choose_token, copy_rows
from maiaray.kernels.workspace import Picked
from maiaray.lang import Int, Tensor, Value, fp32, high, uint8
from maiaray.models.layers.context import STAGE_CHANNEL, LayerContext, MicroBatch
from maiaray.models.layers.residual import Residual
from maiaray.models.layers.weight_layout import EMBEDDING, OUTPUT_HEAD, POSITION_TABLE

TOKENS, LAST_ROWS, DRAWS, MARKS = "tokens", "last rows", "draws", "token marks"
LOGITS, BEST_LOGITS, NEXT_TOKENS = "logits", "best logits", "next tokens"
"""By micro-batch. The host writes the first four, and reads the others."""

STAGE_SEND, STAGE_RECEIVE, CANDIDATES = "stage send", "stage receive", "gather candidates"


class Entrance:
    def __init__(self, stage: LayerContext) -> None:
        self._stage = stage
        self._tokens = stage.table(TOKENS, stage.most.rows) if stage.shape.first else None

    def enter(self, stream: Residual) -> None:
        """The first stage's rows are partial sums, since each chip has some of the vocabulary."""
        stage, kernel, lane = self._stage, self._stage.kernel, stream.lane
        if self._tokens:
            tokens = self._tokens[lane.micro, : lane.rows]
            rows = Picked(stage.resident.matrix(EMBEDDING, 0), tokens, _first_token(stage))
            with kernel.operation("embedding", lane.micro):
                if stage.config.positions:
                    self._add_positions(rows, lane)
                else:
                    copy_rows(stage.space, rows, lane.partial[: lane.rows])
            stream.start(None)
            return
        arriving = _passing(stage, "arriving rows", stream)
        with stage.when(stream.rows > 0), kernel.operation(STAGE_RECEIVE, lane.micro):
            network = kernel.device.network[STAGE_CHANNEL]
            network.receive(arriving, kernel.rank - stage.layout.stage_chips)
        stream.start(arriving)

    def _add_positions(self, rows: Picked, lane: MicroBatch) -> None:
        """The table is dealt out like the vocabulary. The embedding's gain is not for it."""
        stage, share = self._stage, 1 / self._stage.config.embedding_gain
        first = stage.place.shard * stage.config.positions // stage.layout.tp
        table = stage.resident.matrix(POSITION_TABLE, 0)
        places = Picked(table, stage.positions[lane.micro, : lane.rows], first)
        out = lane.partial[: lane.rows]
        map_rows(stage.space, lambda token, place: token + place * share, [rows, places], [out])


class Exit:
    def __init__(self, stage: LayerContext) -> None:
        self._stage, answers = stage, stage.most.answers
        self._head = EMBEDDING if stage.config.tied_embeddings else OUTPUT_HEAD
        if stage.shape.last and answers:
            tokens = stage.resident.holdings[self._head].rows
            self._last_rows = stage.table(LAST_ROWS, answers)
            self._draws = stage.table(DRAWS, answers, dtype=fp32)
            self._logits = stage.table(LOGITS, answers, tokens, dtype=fp32)
            self._best = stage.table(BEST_LOGITS, answers, stage.plan.sampling.top_k, 2, dtype=fp32)
            self._chosen = stage.table(NEXT_TOKENS, answers)
            self._marks = None
            if stage.config.generation.marks_tokens:
                self._marks = stage.table(MARKS, answers, tokens, dtype=uint8)

    def leave(self, stream: Residual) -> None:
        stage, kernel, lane = self._stage, self._stage.kernel, stream.lane
        if stage.shape.last:
            if stage.most.answers:
                with stage.when(lane.answers > 0):
                    self.answer(lane)
            return
        leaving = _passing(stage, "leaving rows", stream)
        with stage.when(stream.rows > 0), kernel.operation(STAGE_SEND, lane.micro):
            map_elements(stage.space, lambda rows: rows, [stream.total], [leaving])
            network = kernel.device.network[STAGE_CHANNEL]
            network.send(leaving, kernel.rank + stage.layout.stage_chips)

    def answer(self, lane: MicroBatch) -> None:
        stage, space, operation = self._stage, self._stage.space, self._stage.kernel.operation
        own, gain = (lane.micro, slice(lane.answers)), stage.config.logit_gain
        with operation("logits", lane.micro):
            last = lane.normed[: lane.answers]
            if stage.most.prefills:
                last = stage.buffer("last normed", stage.most.answers, stage.config.width)[own[1]]
                copy_rows(space, Picked(lane.normed, self._last_rows[own]), last)
            adjusted = None if gain == 1 and not stage.config.logits else self._adjusted
            stage.multiply(self._head, 0, last, self._logits[own], adjusted)
        with operation("next token", lane.micro):
            operands = (self._logits[own], _first_token(stage), self._best[own])
            penalty = stage.config.generation.repetition_penalty
            best_of_logits(space, *operands, self._marks and self._marks[own], penalty)
        candidates = self._best[lane.micro, None]
        if stage.group:
            shape = (stage.layout.tp, stage.most.answers, stage.plan.sampling.top_k, 2)
            candidates = stage.buffer("candidates", *shape, dtype=fp32)
            with operation(CANDIDATES, lane.micro):
                stage.collective("all_gather", self._best[lane.micro], candidates)
        with operation("choose token", lane.micro):
            by_row = candidates.permute(1, 0, 2, 3)[: lane.answers]
            choose_token(space, by_row, self._draws[own], stage.plan.sampling, self._chosen[own])

    def _adjusted(self, logits: Value) -> Value:
        config = self._stage.config
        scaled = logits if config.logit_gain == 1 else logits * config.logit_gain
        return config.logits(scaled) if config.logits else scaled


def _passing(stage: LayerContext, name: str, stream: Residual) -> Tensor:
    """The residual stream goes from stage to stage in BF16."""
    return stage.buffer(name, *map(high, stream.total.shape))[: stream.rows]


def _first_token(stage: LayerContext) -> Int:
    return stage.place.shard * stage.config.vocabulary // stage.layout.tp
