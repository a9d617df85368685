"""The tokens that a step chose, as the host reads them."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import DTypeLike

from maiaray.errors import ProgramError
from maiaray.models.layers.lm_head import BEST_LOGITS, LOGITS, NEXT_TOKENS
from maiaray.models.layers.step import answered
from maiaray.numerics.formats import Array
from maiaray.runner.step_plan import StepPlan


def buffers_to_read(plan: StepPlan) -> list[str]:
    """All logits leave the chips only if a sequence asks for them."""
    wanted = any(each.sampling and each.sampling.return_logits for each in plan.sequences.values())
    return [NEXT_TOKENS, LOGITS if wanted else BEST_LOGITS]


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
        tokens = read(dp_rank, NEXT_TOKENS, np.int32, 1)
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
