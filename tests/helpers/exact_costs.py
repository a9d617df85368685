"""Costs from emulating the very step, to compare interpolated costs with."""

from dataclasses import replace
from functools import partial

import numpy as np

from maiaray.emulator.runtime.backends import Where, open_backend
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.pod import Pod
from maiaray.models.stage.step import Cut
from maiaray.runner.cut_trials import CutTrials
from maiaray.runner.expert_routing import choose_routing, count_choices
from maiaray.runner.model_runner import ModelRunner
from maiaray.runner.static_batch import static_step


def emulated(runner, fabric, launch, faults=(), seed=0):
    """Nanoseconds and joules."""
    job = runner.job
    setup = Setup(
        fabric, (0,) * len(job.chips), False, "summary", seed, chips=job.chips, faults=faults
    )
    with open_backend(setup, Where()) as backend:
        pod = Pod(backend, None, setup.plan())
        runner.attach(pod)
        launch()
    return np.array([pod.now_ps / 1000, pod.dynamic_energy_j])


def reserved(key, chunks, config=None):
    job = key.job(config)
    job.pools[0].reserve([each.stop for each in chunks], max(each.tokens for each in chunks))
    return job, static_step(job, "decode", chunks)


def exact_step(key, chunks, layers=None, choose_cut=None):
    config = replace(key.config, layers=key.config.layers[: layers or None])
    (job, step), experts = reserved(key, chunks, config), config.experts
    routing = experts and choose_routing("uniform", experts, 0)
    runner = ModelRunner(
        job,
        experts and partial(count_choices, experts, routing=routing),
        choose_cut or CutTrials(job),
    )
    return emulated(runner, key.fabric, partial(runner.execute, step), key.faults)


def by_layers(key, chunks):
    """Much quicker for a deep dense model, and as exact."""
    job, step = reserved(key, chunks)
    whole = ModelRunner(job, choose_cut=CutTrials(job)).plan(step).batch.step
    cut = Cut(whole.turns, whole.lanes)
    one, two = (exact_step(key, chunks, layers, lambda *_: cut) for layers in (1, 2))
    return one + (two - one) * (len(key.config.layers) - 1)
