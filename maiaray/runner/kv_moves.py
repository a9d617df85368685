"""Launches that only move KV: from one replica to another, or between HBM and the host."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from maiaray.emulator.isa.program import Program
from maiaray.models.layers.kv_transfer import FIRST_MESSAGES, MESSAGES
from maiaray.models.layers.step import Chunk, Traffic, plan_batch
from maiaray.models.layers.swap import SWAP_COUNT, SWAPPED, Swap
from maiaray.runner.deployment import Deployment, Sending, Task
from maiaray.runner.input_preparation import TableLoader, Tables
from maiaray.runner.job import Job
from maiaray.runner.kv_transfer import Transfers


class Move(NamedTuple):
    programs: list[Program]
    loader: TableLoader


def programs_for(job: Job, name: str, tasks: Mapping[Deployment, Task]) -> list[Program]:
    """By rank. The other pools stand idle."""
    return [each for pool in job.pools for each in pool.programs(name, tasks.get(pool, "idle"))]


def prompt_transfers(
    source: Deployment, target: Deployment, prompts: dict[int, int], renamed: Mapping[int, int] = {}
) -> Transfers:
    """`prompts` has each sequence's tokens."""
    chunks = [Chunk(sequence, 0, tokens) for sequence, tokens in prompts.items()]
    return Transfers(
        source, target, plan_batch(source.plan.config, source.layout, chunks, 1), prompts, renamed
    )


def hand_over(
    job: Job,
    source: Deployment,
    target: Deployment,
    prompts: dict[int, int],
    values: bool,
    renamed: Mapping[int, int] = {},
) -> Move:
    transfers = prompt_transfers(source, target, prompts, renamed)
    tables: dict[int, Tables] = {}
    for pool in (source, target):
        for chip in pool.chips:
            tables[chip.rank] = own = transfers.tables(pool, chip, values)
            own[FIRST_MESSAGES] = np.array([len(own[MESSAGES])], np.int32)
    room = Traffic(*map(_rounded_up, transfers.traffic))
    programs = programs_for(job, "KV transfer", {source: Sending(room), target: room})
    return Move(programs, TableLoader(tables))


def swap_blocks(
    job: Job,
    pool: Deployment,
    group: int,
    pairs: Sequence[tuple[int, int]],
    outward: bool,
    host_blocks: int,
) -> Move:
    """Each pair is a block in HBM and one in the host's memory."""
    task = Swap(outward, _rounded_up(len(pairs)), host_blocks)
    tables: dict[int, Tables] = {
        chip.rank: {
            SWAP_COUNT: np.array([len(pairs) * (pool.layout.group(chip.place) == group)], np.int32),
            SWAPPED: np.array(pairs, np.int32),
        }
        for chip in pool.chips
    }
    name = "KV spill" if outward else "KV restore"
    return Move(programs_for(job, name, {pool: task}), TableLoader(tables))


def _rounded_up(count: int) -> int:
    """To a power of two, so that moves share programs."""
    return 1 << (count - 1).bit_length()
