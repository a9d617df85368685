"""The guesses of speculative decoding, from a draft model or from a multi-token head.

A head's position n takes the model's hidden state at n, and the token after it. For its further
guesses it takes its own, and those positions are computed again once the model has checked them.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from maiaray.emulator.runtime.pod import Outcome
from maiaray.models.parallel.layout import Layout
from maiaray.models.spec.model import ModelSpec
from maiaray.models.stage.step import Chunk
from maiaray.numerics.formats import Array
from maiaray.runner.deployment import RunnerConfig
from maiaray.runner.job import Job
from maiaray.runner.model_runner import StepOutput
from maiaray.runner.static_batch import Phase
from maiaray.runner.static_runner import Continuation, StaticRunner
from maiaray.runner.step_input import SamplingParams


class Draft(NamedTuple):
    job: Job
    guesses: int


def draft_layout(draft: ModelSpec, layout: Layout) -> Layout:
    """One stage. A head is dealt like the model's layers, and a model like their attention."""
    layout = replace(layout, pp=1, redundant_experts=0)
    if draft.multi_token and draft.experts:
        return layout
    if not draft.multi_token:
        layout = replace(layout, weights=None, activations=None)
    return replace(layout, ep=1, replicas=layout.groups)


def draft_options(draft: ModelSpec, options: RunnerConfig) -> RunnerConfig:
    formats = options.quantisation if draft.multi_token else draft.quantisation
    return replace(options, quantisation=formats, micro_batches=None, expert_loads=())


def draft_job(draft: ModelSpec, job: Job) -> Job:
    pools = [(draft_layout(draft, each.layout), each.system) for each in job.pools]
    for layout, _ in pools:
        layout.checked(draft, "For the draft model, {} {}")
    return Job(draft, job.fabric, pools, draft_options(draft, job.options), job)


class Drafter:
    def __init__(
        self, draft: Draft, sequences: Sequence[Continuation], sampling: SamplingParams, chunk: int
    ) -> None:
        self.guesses, self._sequences = draft.guesses, sequences
        self.runner = StaticRunner(draft.job, sequences, sampling, chunk, draft.guesses + 2)
        self.is_head = bool(draft.job.config.multi_token)
        self._computed = [0] * len(sequences)
        self._hidden: dict[int, Array] = {}
        """For a head: the model's, from each sequence's first position that is not computed."""
        self.outcomes: dict[Phase, list[Outcome]] = {"prefill": [], "decode": []}

    def follow_prefill(self, chunks: Iterable[Chunk], hidden: Mapping[int, Array]) -> None:
        """A head leaves the prompt's last position to its first guess."""
        own, previous = [], {}
        for chunk in chunks:
            number = chunk.sequence
            stop = min(chunk.stop, len(self._sequences[number].prompt) - self.is_head)
            if self.is_head:
                previous[number] = hidden[number][: stop - chunk.start]
                self._hidden[number] = hidden[number][stop - chunk.start :]
            own += [Chunk(number, chunk.start, stop, False)] * (stop > chunk.start)
            self._computed[number] = stop
        if own:
            self._execute("prefill", own, {each.sequence: [] for each in own}, previous)

    def guess(self, counts: Mapping[int, int]) -> dict[int, list[int]]:
        """That many tokens for each sequence."""
        guesses: dict[int, list[int]] = {number: [] for number in counts}
        starts, previous = list(self._computed), dict(self._hidden)
        while wanting := [n for n, count in counts.items() if len(guesses[n]) < count]:
            stops = {
                n: len(self._sequences[n].fed) - self.is_head + len(guesses[n]) for n in wanting
            }
            chunks = [Chunk(n, starts[n], stops[n], checked=True) for n in wanting]
            output = self._execute("decode", chunks, guesses, previous)
            for number in wanting:
                if not (self.is_head and guesses[number]):
                    self._computed[number] = stops[number]
                guesses[number].append(output.tokens[number][-1])
                starts[number] = stops[number]
            previous = {number: rows[-1:] for number, rows in output.hidden.items()}
        return guesses

    def roll_back(self, number: int, hidden: Array | None) -> None:
        """To the tokens that the model has accepted, for which it had those hidden states."""
        known = len(self._sequences[number].fed)
        self._computed[number] = min(self._computed[number], known - 1)
        if hidden is not None:
            self._hidden[number] = hidden

    def _execute(
        self,
        phase: Phase,
        chunks: Sequence[Chunk],
        guesses: Mapping[int, list[int]],
        previous: Mapping[int, Array],
    ) -> StepOutput:
        # The two vocabularies may differ in their padding.
        last = self.runner.job.config.vocabulary - 1
        token_ids = {
            n: [min(token, last) for token in (*self._sequences[n].fed, *own)][self.is_head :]
            for n, own in guesses.items()
        }
        step = self.runner.step(phase, chunks, token_ids, previous)
        output = self.runner.execute(
            step._replace(returns_hidden=self.is_head and phase == "decode")
        )
        self.outcomes[phase].append(output.outcome)
        return output
