"""Sequences that are all known at the start, and are dealt to the data-parallel ranks in turn."""

from collections.abc import Iterable
from typing import Literal

import numpy as np

from maiaray.models.stage.paging import Paging
from maiaray.models.stage.step import Chunk
from maiaray.runner.deployment import Deployment
from maiaray.runner.job import Job
from maiaray.runner.step_input import BlockIds, KvTarget, SamplingParams, SequenceInput, StepInput

Phase = Literal["prefill", "decode"]


def reserve(
    job: Job, prompts: list[int], totals: list[int], chunk: int
) -> dict[Deployment, tuple[list[int], int]]:
    """Size the KV caches. Gives the lengths that sequences reach in each pool, and its chunk."""
    growth = {job.prefill: (prompts, chunk)}
    growth[job.decode] = totals, chunk if job.decode is job.prefill else 1
    for pool, each in growth.items():
        pool.reserve(*each)
    return growth


def deal_blocks(paging: Paging, ranks: int, lengths: list[int], chunk: int) -> list[BlockIds]:
    """Each sequence keeps its share throughout. With a window, it uses that as a ring buffer."""
    taken = np.zeros((ranks, len(paging.blocks), 1), int)
    dealt: list[BlockIds] = []
    for number, length in enumerate(lengths):
        shares = np.array(paging.blocks_for([length], chunk))[:, None]
        places = np.arange(-(-length // paging.block_tokens))
        dealt.append((taken[number % ranks] + places % shares).tolist())
        taken[number % ranks] += shares
    return dealt


def static_step(job: Job, phase: Phase, chunks: Iterable[Chunk]) -> StepInput:
    """Without values. Each chunk ends its prompt, and a second pool takes a prefill's KV."""
    pool, greedy = 0 if phase == "prefill" else -1, SamplingParams()
    ranks, targets = job.pools[pool].layout.groups, job.decode.layout.groups
    sends = job.pools[pool] is not job.decode
    sequences = [
        SequenceInput(
            number,
            number % ranks,
            start,
            stop - start,
            stop,
            sampling=greedy if answered else None,
            kv_target=KvTarget(number % targets) if sends else None,
        )
        for number, start, stop, answered in chunks
    ]
    return StepInput(sequences, phase, pool)
