"""What a replica could do at the very best, from the costs of a few steps.

These only rule deployments out, and order the rest. Every figure that a plan reports is that of a
whole replay.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maiaray.models.stage.step import Chunk
from maiaray.serving.costs.step_shape import shape_of_chunks
from maiaray.serving.costs.steps import StepCosts
from maiaray.serving.engine.policies import SchedulerConfig
from maiaray.serving.metrics.latencies import Targets
from maiaray.serving.workload.prefixes import Chains
from maiaray.serving.workload.requests import NS_PER_S, Requests

_LEEWAY = 1.1
"""For what a few even steps do not show."""
_BATCHES = np.geomspace(1, 1 << 16, 1024)


@dataclass(frozen=True)
class Demand:
    """Of the requests that the model can take."""

    fresh_tokens: float
    """To prefill, if nothing were ever forgotten. This and the next are for each arrival."""
    decodes: float
    context: int
    """Of the mean decode."""
    long_prompt: int
    """Fresh tokens, at the targets' percentile."""
    mean_prompt: int

    @classmethod
    def of(cls, requests: Requests, longest: int, percentile: float, cached: bool) -> "Demand":
        inputs, outputs = requests.input_tokens, requests.output_tokens
        taken = requests.fit(longest)
        fresh, chains, seen = inputs.copy(), Chains(requests), set[int]()
        for number in np.flatnonzero(taken).tolist() if cached else ():
            chain = chains.of(number)
            fresh[number] -= max((end for key, end in chain if key in seen), default=0)
            seen.update(key for key, _ in chain)
        fresh, steps = np.maximum(fresh[taken], 1), outputs[taken] - 1.0
        arrivals, contexts = int((requests.parent < 0).sum()), inputs[taken] + steps / 2
        return cls(
            float(fresh.sum()) / arrivals,
            float(steps.sum()) / arrivals,
            max(int((contexts * steps).sum() / max(steps.sum(), 1)), 1),
            int(np.percentile(fresh, percentile)) if len(fresh) else 0,
            int(fresh.mean()) if len(fresh) else 0,
        )


@dataclass(frozen=True)
class Ability:
    """Of one replica."""

    row_s: float
    """For a row of a full step of short prefills."""
    prompt_row_s: float
    """The same for mean prompts, with their attention."""
    attention_s: float
    """What its context adds to a row that decodes, in the fullest step."""
    first_token_s: float
    """For the long prompt, alone."""
    decodes: Sequence[Sequence[float]]
    """Batches of each data-parallel rank, and the time of their steps."""
    groups: int
    kv_batch: float
    """How many mean decodes a rank has room for."""

    @classmethod
    def of(
        cls,
        costs: StepCosts,
        groups: int,
        demand: Demand,
        config: SchedulerConfig,
        kv_tokens: int,
        longest: int,
        rough: bool,
    ) -> "Ability":
        """A `rough` one takes a third of the emulations, and is only more hopeful."""

        def time_s(chunks: list[Chunk], busy: int = groups) -> float:
            works = [shape_of_chunks(chunks if group < busy else ()) for group in range(groups)]
            return costs.of(works)[0] / NS_PER_S

        def row_s(start: int, tokens: int) -> float:
            rows = range(0, size, tokens)
            full = [Chunk(0, start, start + min(tokens, size - row), False) for row in rows]
            return time_s(full) / size / groups

        size, prompt, context = config.chunk_tokens, demand.long_prompt, demand.context
        batch, batches = min(config.max_batch, max(2 * kv_tokens // context, 1)), [1]
        while batches[-1] < batch:
            batches.append(min(2 * batches[-1], batch))
        long_s, brief_s = (time_s([Chunk(0, each - 1, each)] * batch) for each in (context, 1))
        least_s, attention_s = time_s([Chunk(0, 0, 1)], 1), max(long_s - brief_s, 0)
        first_s, decodes = 0.0, [(batch, least_s + attention_s)]
        if not rough:
            parts = (Chunk(0, at, min(at + size, prompt)) for at in range(0, prompt, size))
            first_s = sum(time_s([each], 1) for each in parts)
            decodes = [(n, time_s([Chunk(0, context - 1, context)] * n)) for n in batches]
        # Attention grows no faster than the position, so a prompt's two ends give at most its mean.
        tokens = min(max(demand.mean_prompt, 2), size)
        ends = 0, max(demand.mean_prompt - tokens, 0)
        return cls(
            row_s(0, min(size, longest, 256)),
            sum(row_s(start, tokens) for start in ends) / 2,
            attention_s / batch / groups,
            first_s,
            [(0, least_s), *decodes],
            groups,
            kv_tokens / context,
        )

    def fullest_step(self, most_batch: int, most_s: float) -> tuple[float, float]:
        """Its decodes and its time."""
        batches, times_s = np.transpose(self.decodes)
        batch = min(most_batch, np.interp(most_s, np.maximum.accumulate(times_s), batches))
        return float(self.groups * batch), float(np.interp(batch, batches, times_s))


Pools = Sequence[tuple[int, Ability]]
"""With their replicas: first those that prefill, and last those that decode."""


def least_latencies(pools: Pools, config: SchedulerConfig, demand: Demand) -> Targets:
    step_s = pools[-1][1].decodes[0][1] / (1 + config.speculate) * bool(demand.decodes)
    return Targets(pools[0][1].first_token_s / _LEEWAY, step_s / _LEEWAY)


def most_rate(pools: Pools, config: SchedulerConfig, demand: Demand, targets: Targets) -> float:
    """Of arrivals: that which keeps the busiest pool always full."""
    (prefillers, prefill), (decoders, decode) = pools[0], pools[-1]
    made = _made_in_a_step(config)
    steps = demand.decodes / made
    batch, step_s = decode.fullest_step(config.max_batch, targets.tpot_s * made * _LEEWAY)
    if steps and not batch:
        return 0
    beside_s = steps * (prefill.row_s + prefill.attention_s) * (len(pools) == 1)
    rows_s = (demand.fresh_tokens * prefill.prompt_row_s + beside_s) / prefillers
    decode_s = steps and steps * step_s / (decoders * batch)
    return _LEEWAY / max(rows_s, decode_s)


def likely_rate(pools: Pools, config: SchedulerConfig, demand: Demand, targets: Targets) -> float:
    """If requests came evenly. No bound: it only says what to try first."""
    (prefillers, prefill), (decoders, decode) = pools[0], pools[-1]
    prefill_s, made = demand.fresh_tokens * prefill.prompt_row_s, _made_in_a_step(config)
    if not demand.decodes:
        return prefillers / prefill_s
    batches = _BATCHES.clip(1, max(min(config.max_batch, decode.kv_batch), 1))
    step_s, rows = np.interp(batches, *np.transpose(decode.decodes)), batches * decode.groups
    steps = demand.decodes / made / rows
    busy_s = steps * step_s
    if len(pools) == 1:
        # A step that also prefills reads the weights only once.
        mixed = np.minimum(demand.fresh_tokens / config.chunk_tokens / decode.groups, steps)
        weights_s = np.maximum(step_s - rows * (decode.row_s + decode.attention_s), 0)
        busy_s += prefill_s - mixed * weights_s
    least_s = busy_s[busy_s <= steps * made * targets.tpot_s].min(initial=busy_s[0])
    return min(decoders / float(least_s), prefillers / prefill_s)


def _made_in_a_step(config: SchedulerConfig) -> float:
    return sum(config.acceptance**guess for guess in range(config.speculate + 1))
