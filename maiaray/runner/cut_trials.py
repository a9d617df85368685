"""Chooses among a step's likely cuts into micro-batches, by emulating a layer or two of each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from math import inf
from typing import NamedTuple

from maiaray.emulator.runtime.backends import Where, open_backend
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.pod import Pod
from maiaray.errors import InputError, ProgramError
from maiaray.models.stage.micro_batching import rounded
from maiaray.models.stage.step import Chunk, Cut
from maiaray.runner.deployment import Deployment
from maiaray.runner.expert_routing import choose_routing, count_choices
from maiaray.runner.job import Job
from maiaray.runner.model_runner import ModelRunner
from maiaray.runner.static_batch import static_step

_CONTEXT_BITS, _TRIALS_KEPT = 4, 1024


class _Alike(NamedTuple):
    """A data-parallel rank's decodes or prefills, as if they were equal."""

    chunks: int
    start: int
    tokens: int
    checked: bool

    @classmethod
    def of(cls, chunks: Sequence[Chunk]) -> "_Alike":
        start, tokens = (
            sum(getattr(c, n) for c in chunks) // len(chunks) for n in cls._fields[1:3]
        )
        return cls(len(chunks), rounded(start, _CONTEXT_BITS), tokens, chunks[0].decodes)


class CutTrials:
    """A `CutChooser` for a model runner."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._time_ps = lru_cache(_TRIALS_KEPT)(self._whole_ps)

    def __call__(self, pool: Deployment, cuts: Sequence[Cut], fullest: Sequence[Chunk]) -> Cut:
        """`fullest` are the chunks of the data-parallel rank with most rows."""
        if len(cuts) == 1:
            return cuts[0]
        kinds = ([each for each in fullest if each.decodes == decodes] for decodes in (True, False))
        work = tuple(_Alike.of(each) for each in kinds if each)
        return min(cuts, key=partial(self._time_ps, pool, work))

    def _whole_ps(self, pool: Deployment, work: tuple[_Alike, ...], cut: Cut) -> float:
        try:
            one, two = (self._trial_ps(pool, work, cut, layers) for layers in (1, 2))
        except (InputError, ProgramError):
            return inf  # If no cut can run, the step itself will say why.
        return one + (two - one) * (len(self._job.config.layers) / pool.layout.pp - 1)

    def _trial_ps(self, pool: Deployment, work: tuple[_Alike, ...], cut: Cut, layers: int) -> int:
        """With that many of the commonest layer in each stage."""
        job, layout = self._job, pool.layout
        ((layer, _),) = Counter(job.config.layers).most_common(1)
        longest = max(each.start + each.tokens for each in work)
        config = job.config.cut(layer, layers * layout.pp, longest)
        layout = replace(layout, replicas=1, first_chip=job.chips[pool.plan.first_rank])
        layout = replace(layout, redundant_experts=0)
        options = replace(job.options, pin=0, replacements=())
        trial = Job(config, job.fabric, [(layout, pool.system)], options)
        trial.pools[0].reserve_blocks(1, longest)
        spans = [each for each in work for _ in range(each.chunks * layout.dp)]
        chunks = [
            Chunk(n, s.start, s.start + s.tokens, True, s.checked) for n, s in enumerate(spans)
        ]
        count_experts = None
        if experts := config.experts:
            routing = choose_routing("uniform", experts, 0)
            count_experts = partial(count_choices, experts, routing=routing)
        with running_alone(ModelRunner(trial, count_experts, lambda *_: cut)) as runner:
            return runner.execute(static_step(trial, "decode", chunks)).time_ps


@contextmanager
def running_alone(runner: ModelRunner, **changes: object) -> Iterator[ModelRunner]:
    """On chips of its own in this process, without values. `changes` are to their `Setup`."""
    job = runner.job
    setup = Setup(job.fabric, (0,) * len(job.chips), False, "summary")
    setup = replace(setup, chips=job.chips, kinds=tuple(job.kinds), **changes)  # type: ignore[arg-type]
    with open_backend(setup, Where()) as backend:
        runner.attach(Pod(backend, None, setup.plan()))
        yield runner
