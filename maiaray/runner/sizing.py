"""One step of equal sequences, and how many of them fit."""

import math

from maiaray.errors import InputError, ProgramError
from maiaray.models.stage.step import Chunk
from maiaray.runner.deployment import IDLE, HbmUse
from maiaray.runner.job import Job
from maiaray.runner.static_batch import Phase, reserve, static_step
from maiaray.runner.step_input import StepInput
from maiaray.runner.step_plan import plan_step

MOST_SEQUENCES = 1 << 16


def even_step(job: Job, phase: Phase, batch: int, context: int, listed: int = 0) -> StepInput:
    """Sizes the KV cache for it too. With `listed`, the step names only that many sequences."""
    tokens = context if phase == "prefill" else 1
    reserve(job, [context] * batch, [context] * batch, tokens)
    numbers = range(min(batch, listed or batch))
    return static_step(job, phase, (Chunk(n, context - tokens, context) for n in numbers))


def largest_batch(job: Job, phase: Phase, batch: int, context: int, use: HbmUse) -> int:
    """`batch` fits, with that `use`. Each try writes programs, to add up their buffers."""
    ranks = job.pools[0 if phase == "prefill" else -1].layout.groups
    # Equal sequences differ only in their ranks, so a few stand for tens of thousands.
    period = math.lcm(job.prefill.layout.groups, job.decode.layout.groups)

    def free_bytes(each: int) -> int:
        try:
            count = min(each * ranks, MOST_SEQUENCES)
            tasks = plan_step(job, even_step(job, phase, count, context, period), count).tasks
            return min(pool.free_bytes(tasks.get(pool, IDLE)) for pool in job.pools)
        except (InputError, ProgramError):
            return -1

    last, free = -(-batch // ranks), use.free
    fits, fails = batch // ranks, -(-MOST_SEQUENCES // ranks) + 1
    # A decode's working space grows with its sequences. A prefill's stops at one micro-batch.
    cost = (use.kv + use.working * (phase == "decode")) / last
    while fails - fits > 1:
        guess = min(max(last + int(free // cost), fits + 1), fails - 1)
        left = free_bytes(guess)
        fits, fails = (guess, fails) if left >= 0 else (fits, guess)
        if left == -1:
            # Past some limit other than HBM's, which gives nothing to aim by.
            last, free = (fits + fails) // 2, 0
            continue
        if guess != last and (free - left) * (guess - last) > 0:
            cost = (free - left) / (guess - last)
        last, free = guess, left
        if 0 <= free < cost:
            break
    return max(min(fits * ranks, MOST_SEQUENCES), batch)
