"""Random weights, for a job that this machine can hold."""

from maiaray.emulator.runtime.backends import Where
from maiaray.emulator.runtime.placement import this_machine
from maiaray.errors import InputError
from maiaray.models.loading.random_weights import RandomWeights
from maiaray.runner.job import Job
from maiaray.systems.units import format_bytes


def random_weights_for(job: Job, where: Where, seed: int) -> RandomWeights:
    """No download stands between a preset's name and its hundreds of gigabytes."""
    needed_bytes, memory_bytes = sum(job.weight_bytes()), this_machine().memory_bytes
    if where.is_unplaced and needed_bytes > memory_bytes:
        raise InputError(
            f"The random weights would take {format_bytes(needed_bytes)}, and this machine has "
            f"{format_bytes(memory_bytes)}. Give a config with fewer layers, narrower --weights, "
            "or a cluster's --address."
        )
    return RandomWeights(seed)
