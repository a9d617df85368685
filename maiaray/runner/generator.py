"""The fixed schedule of `generate`: chunked prefill of all prompts, and then decode."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from maiaray.emulator.runtime.pod import Outcome, Pod
from maiaray.models.stage.step import Chunk
from maiaray.numerics.formats import Array
from maiaray.runner import expert_routing
from maiaray.runner.job import Job
from maiaray.runner.model_runner import ModelRunner
from maiaray.runner.static_batch import Phase, deal_blocks, reserve, static_step
from maiaray.runner.step_input import SamplingParams, StepInput
from maiaray.runner.weight_loading import Weights


@dataclass
class Continuation:
    prompt: list[int]
    most_tokens: int
    forced: Sequence[int] = ()
    """Fed to the following steps in place of the model's own choices."""
    tokens: list[int] = field(default_factory=list)
    logits: list[Any] = field(default_factory=list)
    """What the generator's `keep` made of each step's."""
    first_token_ps: int = 0

    @property
    def fed(self) -> list[int]:
        return [*self.prompt, *self.forced, *self.tokens[len(self.forced) :]]


class Generator:
    def __init__(
        self, job: Job, sequences: list[Continuation], chunk: int, sampling: SamplingParams
    ) -> None:
        """Raises InputError if the model does not fit. A sequence's number extends the seed."""
        self._runner, self._sequences, self._sampling = ModelRunner(job), sequences, sampling
        prompts = [len(each.prompt) for each in sequences]
        totals = [len(each.prompt) + each.most_tokens - 1 for each in sequences]
        self._blocks = {
            pool: deal_blocks(pool.plan.paging, pool.layout.groups, *growth)
            for pool, growth in reserve(job, prompts, totals, min(chunk, max(prompts))).items()
        }
        self._prefills = list(_prefill_steps(prompts, job.prefill.layout.groups, chunk))
        for chunks in self._prefills:
            self._runner.compile(self._step("prefill", chunks))
        if totals != prompts:
            first = [Chunk(number, length, length + 1) for number, length in enumerate(prompts)]
            self._runner.compile(self._step("decode", first))
        self.outcomes: dict[Phase, list[Outcome]] = {"prefill": [], "decode": []}
        layers, experts = len(job.config.layers), job.config.experts
        self.expert_tokens = np.zeros((layers, experts.count if experts else 0), np.int64)

    def run(
        self,
        pod: Pod,
        checkpoint: Weights,
        keep: Callable[[Array], object] | None,
        advance: Callable[[], None],
    ) -> None:
        """Logits leave the chips only if there is a `keep` to give them to."""
        self._sampling = self._sampling._replace(return_logits=bool(keep))
        self._runner.attach(pod, checkpoint)
        for chunks in self._prefills:
            self._execute("prefill", chunks, keep)
        advance()
        while chunks := list(self._unfinished()):
            self._execute("decode", chunks, keep)
            advance()

    def _unfinished(self) -> Iterator[Chunk]:
        for number, each in enumerate(self._sequences):
            made, ends = len(each.tokens), self._runner.job.config.end_tokens
            if made < each.most_tokens and (made <= len(each.forced) or each.fed[-1] not in ends):
                yield Chunk(number, len(each.prompt) + made - 1, len(each.prompt) + made)

    def _step(self, phase: Phase, chunks: list[Chunk]) -> StepInput:
        job, sequences = self._runner.job, []
        step = static_step(job, phase, chunks)
        for each in step.sequences:
            own, target = self._sequences[each.id], each.kv_target
            seed = (*self._sampling.seed, each.id)
            sampling = self._sampling._replace(seed=seed, max_tokens=own.most_tokens)
            sequences.append(
                each._replace(
                    prompt_tokens=len(own.prompt),
                    token_ids=own.fed,
                    block_ids=self._blocks[job.pools[step.pool]][each.id],
                    sampling=each.sampling and sampling,
                    kv_target=target
                    and target._replace(block_ids=self._blocks[job.decode][each.id]),
                )
            )
        return step._replace(sequences=sequences)

    def _execute(
        self, phase: Phase, chunks: list[Chunk], keep: Callable[[Array], object] | None
    ) -> None:
        output = self._runner.execute(self._step(phase, chunks))
        for columns in output.routing:
            self._runner.pod.record(expert_routing.TABLE, columns)
            np.add.at(self.expert_tokens, (columns["layer"], columns["expert"]), 1)
        for number, token in output.tokens.items():
            sequence = self._sequences[number]
            sequence.tokens.append(token)
            sequence.first_token_ps = sequence.first_token_ps or output.outcome.end_ps
            if keep:
                sequence.logits.append(keep(output.logits[number]))
        self.outcomes[phase].append(output.outcome)


def _prefill_steps(prompts: list[int], ranks: int, most: int) -> Iterator[list[Chunk]]:
    """Each data-parallel rank takes its prompts in order, `most` tokens a step."""
    queues = [
        deque(Chunk(number, 0, prompts[number]) for number in range(rank, len(prompts), ranks))
        for rank in range(ranks)
    ]
    while any(queues):
        chunks = []
        for queue in queues:
            room = most
            while queue and room:
                rest = queue.popleft()
                stop = min(rest.start + room, rest.stop)
                chunks.append(Chunk(rest.sequence, rest.start, stop, stop == rest.stop))
                room -= stop - rest.start
                if stop < rest.stop:
                    queue.appendleft(rest._replace(start=stop))
        yield chunks
