"""The tables that the host writes for a step."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from maiaray.emulator.runtime.messages import HostWrite
from maiaray.models.layers import embedding
from maiaray.models.stage import context
from maiaray.models.stage.step import Chunk, Step, counts_of
from maiaray.runner.deployment import Tables, Worker
from maiaray.runner.step_plan import StepPlan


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
