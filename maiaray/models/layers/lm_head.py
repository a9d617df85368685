"""How rows leave a pipeline stage: as sampled tokens from the last, and else as activations."""

from maiaray.kernels.rows import map_elements
from maiaray.kernels.vocabulary import SamplingRow, best_of_logits, choose_token, copy_rows
from maiaray.kernels.workspace import Picked
from maiaray.lang import Value, bf16, fp32, uint8
from maiaray.models.layers.block import Piece, Stack
from maiaray.models.layers.embedding import first_token, passing_rows
from maiaray.models.layers.residual import Residual
from maiaray.models.parallel.sharding import Shard
from maiaray.models.spec.model import EMBEDDING, OUTPUT_HEAD
from maiaray.models.stage.context import STAGE_CHANNEL, LayerContext, MicroBatch

LAST_ROWS, SAMPLING, MARKS = "last rows", "sampling", "token marks"
LOGITS, BEST_LOGITS, NEXT_TOKENS = "logits", "best logits", "next tokens"
HIDDEN = "hidden states"
"""By micro-batch. The host writes the first three, and reads the others."""

STAGE_SEND, CANDIDATES = "stage send", "gather candidates"


def head_stacks(shard: Shard) -> dict[str, Stack]:
    name = EMBEDDING if shard.config.tied_embeddings else OUTPUT_HEAD
    return {name: Stack.of(Piece.of(shard.config.end_sources()[name], shard.vocabulary))}


class Exit:
    def __init__(self, stage: LayerContext) -> None:
        self._stage, answers = stage, stage.most.answers
        self._head = EMBEDDING if stage.config.tied_embeddings else OUTPUT_HEAD
        if stage.shape.last and answers:
            tokens = stage.resident.layouts[self._head].rows
            self._last_rows = stage.table(LAST_ROWS, answers)
            self._logits = stage.table(LOGITS, answers, tokens, dtype=fp32)
            self._best = stage.table(BEST_LOGITS, answers, stage.step.top_k, 2, dtype=fp32)
            self._chosen = stage.table(NEXT_TOKENS, answers)
            self._sampling = self._marks = None
            if stage.step.top_k > 1:
                self._sampling = stage.table(SAMPLING, answers, len(SamplingRow()), dtype=fp32)
            if stage.config.generation.marks_tokens:
                self._marks = stage.table(MARKS, answers, tokens, dtype=uint8)

    def leave(self, stream: Residual) -> None:
        stage, kernel, batch = self._stage, self._stage.kernel, stream.batch
        if stage.shape.last:
            if stage.step.keeps_hidden:
                kept = stage.table(HIDDEN, stage.most.rows, stage.config.width, dtype=bf16)
                with kernel.operation("logits", batch.micro):
                    kernel.device.dma.copy(batch.normed, kept[batch.micro, : batch.rows])
            if stage.most.answers:
                with stage.when(batch.answers > 0):
                    self.answer(batch)
            return
        leaving = passing_rows(stage, "leaving rows", stream)
        with stage.when(stream.rows > 0), kernel.operation(STAGE_SEND, batch.micro):
            map_elements(stage.space, lambda rows: rows, [stream.total], [leaving])
            network = kernel.device.network[STAGE_CHANNEL]
            network.send(leaving, kernel.rank + stage.layout.stride("stage"))

    def answer(self, batch: MicroBatch) -> None:
        stage, space, operation = self._stage, self._stage.space, self._stage.kernel.operation
        own, gain = (batch.micro, slice(batch.answers)), stage.config.logit_gain
        with operation("logits", batch.micro):
            last = batch.normed[: batch.answers]
            if stage.most.prefills:
                last = stage.buffer("last normed", stage.most.answers, stage.config.width)[own[1]]
                copy_rows(space, Picked(batch.normed, self._last_rows[own]), last)
            adjusted = None if gain == 1 and not stage.config.logits else self._adjusted
            stage.multiply(self._head, 0, last, self._logits[own], adjusted)
        with operation("next token", batch.micro):
            operands = (self._logits[own], first_token(stage), self._best[own])
            penalty = stage.config.generation.repetition_penalty
            best_of_logits(space, *operands, self._marks and self._marks[own], penalty)
        candidates = self._best[batch.micro, None]
        if stage.group:
            shape = (stage.layout.tp, stage.most.answers, stage.step.top_k, 2)
            candidates = stage.buffer("candidates", *shape, dtype=fp32)
            with operation(CANDIDATES, batch.micro):
                stage.collective("all_gather", self._best[batch.micro], candidates)
        with operation("choose token", batch.micro):
            by_row = candidates.permute(1, 0, 2, 3)[: batch.answers]
            choose_token(space, by_row, self._sampling and self._sampling[own], self._chosen[own])

    def _adjusted(self, logits: Value) -> Value:
        config = self._stage.config
        scaled = logits if config.logit_gain == 1 else logits * config.logit_gain
        return config.logits(scaled) if config.logits else scaled
