"""The tokens that a step chose, as the host reads them."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from maiaray.emulator.runtime.pod import Outcome
from maiaray.errors import ProgramError
from maiaray.models.layers.lm_head import BEST_LOGITS, LOGITS, NEXT_TOKENS
from maiaray.models.layers.step import Batch, Chunk, answered
from maiaray.numerics.formats import Array
from maiaray.runner.deployment import Deployment


def buffers_to_read(all_logits: bool) -> list[str]:
    return [NEXT_TOKENS, LOGITS if all_logits else BEST_LOGITS]


def answers_of(
    pool: Deployment, batch: Batch, outcome: Outcome, all_logits: bool
) -> Iterator[tuple[Chunk, int, Array]]:
    """Each chunk that wanted a token, with that and its logits."""
    layout, step = pool.layout, batch.step

    def read(group: int, name: str, dtype: DTypeLike, shards: int) -> Array:
        """The shards side by side."""
        first = pool.plan.first_rank + layout.chip(group, layout.pp - 1, 0)
        parts = (np.frombuffer(outcome.contents[first + n, name], dtype) for n in range(shards))
        return np.concatenate(
            [each.reshape(step.micro_batches, step.most.answers, -1) for each in parts], -1
        )

    for group in range(layout.groups if step.most.answers else 0):
        tokens = read(group, NEXT_TOKENS, np.int32, 1)
        logits = read(group, buffers_to_read(all_logits)[1], np.float32, layout.tp)
        for micro, chunks in enumerate(batch.chunks[group]):
            for row, place in enumerate(answered(chunks)):
                if not chunks[place].answered:
                    continue
                if not np.isfinite(logits[micro, row]).all():
                    raise ProgramError(
                        "The logits are not finite. Check the checkpoint for NaN or infinity."
                    )
                yield chunks[place], int(tokens[micro, row, 0]), logits[micro, row]
