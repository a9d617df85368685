"""The tables that the host writes for a step, and the tokens that it reads back."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import DTypeLike

from maiaray.emulator.runtime.messages import HostWrite
from maiaray.errors import ProgramError
from maiaray.kernels.vocabulary import SamplingRow
from maiaray.models.layers import embedding, lm_head
from maiaray.models.spec.model import ModelSpec
from maiaray.models.stage import context
from maiaray.models.stage.step import Chunk, Step, answered, counts_of
from maiaray.numerics.formats import Array
from maiaray.runner.deployment import Tables, Worker
from maiaray.runner.step_input import SequenceInput
from maiaray.runner.step_plan import StepPlan

_LEAST_TEMPERATURE = 1e-30
"""FP32 still holds it."""


@dataclass(frozen=True)
class TableLoader:
    by_rank: Mapping[int, Tables]

    def __call__(self, rank: int) -> Iterator[HostWrite]:
        for name, table in self.by_rank.get(rank, {}).items():
            yield HostWrite(name, 0, table)


def control_tables(step: Step, runs: list[list[Chunk]], longest_decode: int) -> Tables:
    """The counts and lengths that steer a program's loops. `runs` are a rank's micro-batches."""
    most, counts = step.most, []
    sequences = np.zeros((len(runs), most.decodes + most.prefills, 3), np.int32)
    for micro, chunks in enumerate(runs):
        longest = max((each.stop for each in chunks if each.tokens == 1), default=1)
        counts.append((*counts_of(chunks), longest_decode or longest))
        if chunks:
            tokens, contexts = [each.tokens for each in chunks], [each.stop for each in chunks]
            sequences[micro, : len(chunks)] = np.transpose(
                [np.cumsum(tokens) - tokens, tokens, contexts]
            )
    return {context.COUNTS: np.array(counts, np.int32), context.SEQUENCES: sequences}


def value_tables(plan: StepPlan, chip: Worker) -> Tables:
    """What only a step with values needs."""
    pool, most, paging = plan.pool, plan.batch.step.most, plan.pool.plan.paging
    runs = plan.batch.chunks[chip.dp_rank]
    groups = len(paging.groups)
    region_pages = [pool.plan.region_pages(chip.shape, each) for each in range(groups)]
    tokens, positions = np.zeros((2, len(runs), most.rows), np.int32)
    slots = np.zeros((len(runs), groups, most.rows), np.int32)
    pages = np.zeros((*slots.shape[:2], most.decodes + most.prefills, paging.table_width), np.int32)
    for micro, chunks in enumerate(runs):
        row = 0
        for place, chunk in enumerate(chunks):
            sequence, own = plan.sequences[chunk.sequence], range(chunk.start, chunk.stop)
            rows, row = slice(row, row + chunk.tokens), row + chunk.tokens
            positions[micro, rows] = own
            tokens[micro, rows] = sequence.token_ids[chunk.start : chunk.stop]
            for group in range(groups):
                table = paging.page_table(sequence.block_ids[group], region_pages[group])
                pages[micro, group, place, : len(table)] = table
                slots[micro, group, rows] = paging.slots(table, own)
    tables: Tables = {context.PAGES: pages, context.SLOTS: slots, context.POSITIONS: positions}
    if chip.shape.first:
        tables[embedding.TOKENS] = tokens
    return tables


def sampling_tables(plan: StepPlan, chip: Worker) -> Tables:
    """With a row for each sequence whose logits are computed."""
    if not (chip.shape.last and plan.batch.step.most.answers):
        return {}
    config, step, own = plan.pool.plan.config, plan.batch.step, chip.shard.vocabulary
    shape = (step.micro_batches, step.most.answers)
    tables: Tables = {lm_head.LAST_ROWS: np.zeros(shape, np.int32)}
    if step.top_k > 1:
        tables[lm_head.SAMPLING] = np.full((*shape, len(SamplingRow())), SamplingRow(), np.float32)
    if config.generation.marks_tokens:
        tables[lm_head.MARKS] = np.zeros((*shape, len(own)), np.uint8)
    for micro, chunks in enumerate(plan.batch.chunks[chip.dp_rank]):
        row_ends = np.cumsum([each.tokens for each in chunks], dtype=int)
        for row, place in enumerate(answered(chunks)):
            tables[lm_head.LAST_ROWS][micro, row] = row_ends[place] - 1
            if not chunks[place].answered:
                continue
            sequence = plan.sequences[chunks[place].sequence]
            if step.top_k > 1:
                tables[lm_head.SAMPLING][micro, row] = _sampling_row(sequence)
            if config.generation.marks_tokens:
                tables[lm_head.MARKS][micro, row] = _marks(sequence, config)[own.start : own.stop]
    return tables


def _sampling_row(sequence: SequenceInput) -> SamplingRow:
    sampling = sequence.sampling
    assert sampling
    draw = np.random.default_rng([*sampling.seed, sequence.stop]).random(dtype=np.float32)
    temperature = max(sampling.temperature, _LEAST_TEMPERATURE)
    return SamplingRow(temperature, sampling.candidates, sampling.top_p, draw)


def _marks(sequence: SequenceInput, config: ModelSpec) -> Array:
    """They follow from the sequence's tokens alone, and the chips apply them to the logits."""
    assert sequence.sampling
    tokens = sequence.token_ids[: sequence.stop]
    lengths = sequence.prompt_tokens, sequence.sampling.max_tokens
    return config.generation.marks(tokens, *lengths, config.end_tokens, config.vocabulary)


def buffers_to_read(plan: StepPlan) -> list[str]:
    """All logits leave the chips only if a sequence asks for them."""
    wanted = any(each.sampling and each.sampling.return_logits for each in plan.sequences.values())
    return [lm_head.NEXT_TOKENS, lm_head.LOGITS if wanted else lm_head.BEST_LOGITS]


def sampled_tokens(
    plan: StepPlan, contents: Mapping[tuple[int, str], bytes]
) -> tuple[dict[int, int], dict[int, Array]]:
    """The tokens and the logits that were asked for, by sequence id."""
    layout, step, logits_buffer = plan.pool.layout, plan.batch.step, buffers_to_read(plan)[1]

    def read(dp_rank: int, name: str, dtype: DTypeLike, shards: int) -> Array:
        """The shards side by side."""
        first = plan.pool.plan.first_rank + layout.chip(dp_rank, layout.pp - 1, 0)
        parts = (np.frombuffer(contents[first + n, name], dtype) for n in range(shards))
        return np.concatenate(
            [each.reshape(step.micro_batches, step.most.answers, -1) for each in parts], -1
        )

    sampled, returned = {}, {}
    for dp_rank in range(layout.groups if step.most.answers else 0):
        tokens = read(dp_rank, lm_head.NEXT_TOKENS, np.int32, 1)
        logits = read(dp_rank, logits_buffer, np.float32, layout.tp)
        for micro, chunks in enumerate(plan.batch.chunks[dp_rank]):
            for row, place in enumerate(answered(chunks)):
                sequence = plan.sequences[chunks[place].sequence]
                if not (chunks[place].answered and sequence.sampling):
                    continue
                if not np.isfinite(logits[micro, row]).all():
                    raise ProgramError(
                        "The logits are not finite. Check the checkpoint for NaN or infinity."
                    )
                sampled[sequence.id] = int(tokens[micro, row, 0])
                if sequence.sampling.return_logits:
                    returned[sequence.id] = logits[micro, row]
    return sampled, returned
