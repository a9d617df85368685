"""A scheduler that shares nothing with maiaray's, and drives the model runner as vLLM would."""

from contextlib import contextmanager
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory

from maiaray.api.session.session import Session
from maiaray.api.setup.model import ModelSetup
from maiaray.models.loading.checkpoint import Checkpoint
from maiaray.runner.model_runner import ModelRunner
from maiaray.runner.step_input import SamplingParams, SequenceInput, StepInput
from tests.helpers.small_setups import SMALL_CHIP


@contextmanager
def open_runner(model, blocks, longest, **options):
    setup = ModelSetup({"overrides": SMALL_CHIP} | options)
    config = setup.config(model)
    job = setup.job(config)
    job.pools[0].reserve_blocks(blocks, longest, host_blocks=blocks)
    runner = ModelRunner(job)
    with TemporaryDirectory() as out:
        session = Session("generate", {"actors": "none", "out": out})
        with session.open(setup.system, job.chips, True, {}, kinds=job.kinds) as pod:
            runner.attach(pod, Checkpoint.open(model, config, job.pools[0].plan.quantisation.kv))
            yield runner


@dataclass
class Running:
    id: int
    dp_rank: int
    prompt: list
    sampling: SamplingParams
    blocks: list
    computed: int = 0
    made: list = field(default_factory=list)


class OwnScheduler:
    """Blocks come shuffled, and every prompt goes in chunks of random sizes."""

    def __init__(self, runner, random, most_chunk):
        self.runner, self._random, self._most_chunk = runner, random, most_chunk
        pool = runner.job.pools[0]
        self._paging, self.running, self._added = pool.plan.paging, [], 0
        self._free = [
            [random.sample(range(count), count) for count in self._paging.blocks]
            for _ in range(pool.layout.groups)
        ]

    def add(self, prompt, sampling):
        self._added += 1
        dp_rank, blocks = self._random.randrange(len(self._free)), [[] for _ in self._free[0]]
        self.running.append(Running(1000 - self._added, dp_rank, prompt, sampling, blocks))
        return self.running[-1]

    def step(self):
        sequences = [self._scheduled(each) for each in self.running]
        output = self.runner.execute(StepInput(self._random.sample(sequences, len(sequences))))
        assert output.tokens.keys() == {each.id for each in sequences if each.sampling}
        for each, sequence in zip(list(self.running), sequences, strict=True):
            each.computed = sequence.stop
            each.made += output.tokens[each.id] if sequence.sampling else []
            if len(each.made) == each.sampling.max_tokens:
                self.running.remove(each)
                for free, held in zip(self._free[each.dp_rank], each.blocks, strict=True):
                    free.extend(held)
        return sequences

    def _scheduled(self, each):
        tokens = each.prompt + each.made
        stop = min(each.computed + self._random.randint(1, self._most_chunk), len(tokens))
        for free, held in zip(self._free[each.dp_rank], each.blocks, strict=True):
            while len(held) * self._paging.block_tokens < stop:
                held.append(free.pop())
        lengths = each.computed, stop - each.computed, len(each.prompt)
        sampling = each.sampling if stop == len(tokens) else None
        return SequenceInput(each.id, each.dp_rank, *lengths, tokens, each.blocks, sampling)
