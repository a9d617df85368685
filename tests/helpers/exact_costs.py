"""Costs from emulating the very step, to compare interpolated costs with."""

from dataclasses import replace

import numpy as np

from maiaray.emulator.runtime.backends import Where, open_backend
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.pod import Pod
from maiaray.models.layers.step import plan_batch
from maiaray.runner.expert_loads import count_choices
from maiaray.runner.expert_routing import choose_routing
from maiaray.runner.input_preparation import TableLoader
from maiaray.runner.job import step_tables
from maiaray.runner.kv_moves import Move


def emulated(job, fabric, move, faults=(), seed=0):
    """Nanoseconds and joules."""
    setup = Setup(
        fabric, (0,) * len(job.chips), False, "summary", seed, chips=job.chips, faults=faults
    )
    with open_backend(setup, Where()) as backend:
        pod = Pod(backend, None, setup.plan())
        pod.launch(move.programs, {}, [move.loader])
    return np.array([pod.now_ps / 1000, pod.dynamic_energy_j])


def exact_step(site, chunks, layers=None):
    config = replace(site.config, layers=layers or site.config.layers)
    job, experts = site.job(config), config.experts
    (pool,) = job.pools
    pool.reserve([each.stop for each in chunks], max(each.tokens for each in chunks))
    batch = plan_batch(config, pool.layout, chunks, site.options.micro_batches)
    counts = experts and count_choices(experts, batch, choose_routing("uniform", experts, 0))
    move = Move(pool.programs("", batch.step), TableLoader(step_tables(pool, batch, counts, None)))
    return emulated(job, site.fabric, move, site.faults)


def by_layers(site, chunks):
    """Much quicker for a deep dense model, and as exact."""
    one, two = (exact_step(site, chunks, layers) for layers in (1, 2))
    return one + (two - one) * (site.config.layers - 1)
