"""The tables that the host writes for a step."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from maiaray.emulator.runtime.messages import HostWrite
from maiaray.models.layers import context, embedding, lm_head
from maiaray.models.layers.paging import KINDS
from maiaray.models.layers.step import Batch, Chunk, answered, counts_of
from maiaray.models.spec.model import ModelSpec
from maiaray.numerics.formats import Array
from maiaray.runner.deployment import Chip, Deployment

Tables = dict[str, Array]


@dataclass(frozen=True)
class TableLoader:
    by_rank: Mapping[int, Tables]

    def __call__(self, rank: int) -> Iterator[HostWrite]:
        for name, table in self.by_rank.get(rank, {}).items():
            yield HostWrite(name, 0, table)


@dataclass(frozen=True)
class Feed:
    """What only a run with values needs."""

    tokens: Mapping[int, Sequence[int]]
    """Of each sequence, so far."""
    lengths: Mapping[int, tuple[int, int]]
    """Of each sequence: its prompt's, and the most that it may add."""
    seed: int

    def draw(self, chunk: Chunk) -> float:
        """The same in any layout and batch."""
        return np.random.default_rng([self.seed, chunk.sequence, chunk.stop]).random(
            dtype=np.float32
        )

    def marks(self, chunk: Chunk, config: ModelSpec) -> Array:
        """They follow from the sequence's tokens alone, and the chips apply them to the logits."""
        tokens, lengths = self.tokens[chunk.sequence][: chunk.stop], self.lengths[chunk.sequence]
        return config.generation.marks(tokens, *lengths, config.end_tokens, config.vocabulary)


def steering_tables(batch: Batch, group: int) -> Tables:
    most, runs = batch.step.most, batch.chunks[group]
    counts = []
    sequences = np.zeros((len(runs), most.decodes + most.prefills, 3), np.int32)
    for micro, chunks in enumerate(runs):
        longest = max((each.stop for each in chunks if each.tokens == 1), default=1)
        counts.append((*counts_of(chunks), longest))
        if chunks:
            tokens, contexts = [each.tokens for each in chunks], [each.stop for each in chunks]
            sequences[micro, : len(chunks)] = np.transpose(
                [np.cumsum(tokens) - tokens, tokens, contexts]
            )
    return {context.COUNTS: np.array(counts, np.int32), context.SEQUENCES: sequences}


def value_tables(pool: Deployment, chip: Chip, batch: Batch, feed: Feed) -> Tables:
    most, runs = batch.step.most, batch.chunks[pool.layout.group(chip.place)]
    kinds, region_pages = KINDS[: 1 + any(chip.shape.windowed)], pool.region_pages(chip)
    shapes = {
        context.PAGES: (len(kinds), most.decodes + most.prefills, pool.plan.paging.table_width),
        context.SLOTS: (len(kinds), most.rows),
        context.POSITIONS: (most.rows,),
        embedding.TOKENS: (most.rows,),
        lm_head.LAST_ROWS: (most.answers,),
    }
    tables: Tables = {
        name: np.zeros((len(runs), *shape), np.int32) for name, shape in shapes.items()
    }
    tables[lm_head.DRAWS] = np.zeros((len(runs), most.answers), np.float32)
    config, own = pool.plan.config, chip.shard.vocabulary
    if marked := chip.shape.last and most.answers and config.generation.marks_tokens:
        tables[lm_head.MARKS] = np.zeros((len(runs), most.answers, len(own)), np.uint8)
    for micro, chunks in enumerate(runs):
        row_ends = np.cumsum([each.tokens for each in chunks], dtype=int)
        for place, chunk in enumerate(chunks):
            rows, pages = (
                slice(row_ends[place] - chunk.tokens, row_ends[place]),
                pool.tables_of(chunk.sequence),
            )
            positions = range(chunk.start, chunk.stop)
            tables[context.POSITIONS][micro, rows] = positions
            tables[embedding.TOKENS][micro, rows] = feed.tokens[chunk.sequence][
                chunk.start : chunk.stop
            ]
            for kind in kinds:
                where = (chunk.sequence, kind, region_pages)
                tables[context.PAGES][micro, kind, place] = pages.table(*where)
                tables[context.SLOTS][micro, kind, rows] = pages.slots(*where, positions)
        for number, place in enumerate(answered(chunks)):
            tables[lm_head.LAST_ROWS][micro, number] = row_ends[place] - 1
            tables[lm_head.DRAWS][micro, number] = feed.draw(chunks[place])
            if marked:
                marks = feed.marks(chunks[place], config)
                tables[lm_head.MARKS][micro, number] = marks[own.start : own.stop]
    if not chip.shape.first:
        del tables[embedding.TOKENS]
    if not (chip.shape.last and most.answers):
        del tables[lm_head.LAST_ROWS], tables[lm_head.DRAWS]
    return tables
