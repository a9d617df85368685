"""Runs prompts through a job with real values: chunked prefill, and then decode."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from maiaray.emulator.runtime.messages import Loader
from maiaray.emulator.runtime.pod import Outcome, Pod
from maiaray.models.layers.moe import CHOICES
from maiaray.models.layers.step import Chunk
from maiaray.numerics.formats import Array
from maiaray.runner import expert_routing
from maiaray.runner.expert_loads import count_choices, recorded_choices
from maiaray.runner.input_preparation import Feed
from maiaray.runner.job import Job, Launch, Phase
from maiaray.runner.sampled_tokens import answers_of, buffers_to_read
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
    def __init__(self, job: Job, sequences: list[Continuation], chunk: int, seed: int) -> None:
        """Raises InputError if the model does not fit."""
        self._job, self._sequences, self._seed = job, sequences, seed
        prompts = [len(each.prompt) for each in sequences]
        totals = [len(each.prompt) + each.most_tokens - 1 for each in sequences]
        job.reserve(prompts, totals, min(chunk, max(prompts)))
        steps = _prefill_steps(prompts, job.prefill.layout.groups, chunk)
        self._prefills = [job.plan("prefill", chunks) for chunks in steps]
        first = [Chunk(number, length, length + 1) for number, length in enumerate(prompts)]
        for launch in (*self._prefills, *[job.plan("decode", first)] * (totals != prompts)):
            job.programs(launch)
        self.outcomes: dict[Phase, list[Outcome]] = {"prefill": [], "decode": []}
        experts = job.config.experts
        self.expert_tokens = np.zeros(
            (job.config.layers, experts.count if experts else 0), np.int64
        )

    def run(
        self,
        pod: Pod,
        checkpoint: Weights,
        keep: Callable[[Array], object] | None,
        advance: Callable[[], None],
    ) -> None:
        """Logits leave the chips only if there is a `keep` to give them to."""
        job = self._job
        loaders: list[Loader] = [job.weights(checkpoint)]
        if job.options.pin:
            pod.launch(
                [each for pool in job.pools for each in pool.programs("pin", "pin")], {}, loaders
            )
            loaders = []
        for launch in self._prefills:
            self._launch(pod, launch, loaders, keep)
            loaders = []
        advance()
        while chunks := list(self._unfinished()):
            self._launch(pod, job.plan("decode", chunks), [], keep)
            advance()

    def _unfinished(self) -> Iterator[Chunk]:
        for number, each in enumerate(self._sequences):
            made, ends = len(each.tokens), self._job.config.end_tokens
            if made == each.most_tokens or (made > len(each.forced) and each.tokens[-1] in ends):
                self._job.decode.tables_of(number).release(number)
            else:
                yield Chunk(number, len(each.prompt) + made - 1, len(each.prompt) + made)

    def _launch(
        self,
        pod: Pod,
        launch: Launch,
        loaders: list[Loader],
        keep: Callable[[Array], object] | None,
    ) -> None:
        job, experts = self._job, self._job.config.experts
        feed = Feed(
            {n: each.fed for n, each in enumerate(self._sequences)},
            {n: (len(each.prompt), each.most_tokens) for n, each in enumerate(self._sequences)},
            self._seed,
        )
        tables = job.tables(
            launch, count_choices(experts, launch.batch, None) if experts else None, feed
        )
        reads = [*buffers_to_read(bool(keep)), CHOICES]
        outcome = pod.launch(job.programs(launch), {}, [*loaders, tables], reads)
        for columns in recorded_choices(launch.pool, launch.batch, outcome.contents):
            pod.record(expert_routing.TABLE, columns)
            np.add.at(self.expert_tokens, (columns["layer"], columns["expert"]), 1)
        for chunk, token, logits in answers_of(launch.pool, launch.batch, outcome, bool(keep)):
            sequence = self._sequences[chunk.sequence]
            sequence.tokens.append(token)
            sequence.first_token_ps = sequence.first_token_ps or outcome.end_ps
            if keep:
                sequence.logits.append(keep(logits))
        self.outcomes[launch.phase].append(replace(outcome, contents={}))


def _prefill_steps(prompts: list[int], groups: int, most: int) -> Iterator[list[Chunk]]:
    """Each group takes its prompts in order, `most` tokens a step."""
    queues = [
        deque(Chunk(number, 0, prompts[number]) for number in range(group, len(prompts), groups))
        for group in range(groups)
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
