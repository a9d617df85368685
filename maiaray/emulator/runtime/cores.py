"""The cores and memory that this process may use, and how actors share those cores."""

import math
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_MEMBERSHIP, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def usable_cores() -> int:
    """Within this process's affinity and its container's quota."""
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quotas = (
        *_cgroup_values("", "cpu.max"),
        *_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    )
    return min([cores, *(math.ceil(quota / period) for quota, period in quotas)])


def usable_memory_bytes(free: bool) -> int:
    """Within its container's limit: all of it, or only what is `free`."""
    import psutil

    memory = psutil.virtual_memory()
    limits = (*_cgroup_values("", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes"))
    return min([memory.available if free else memory.total, *(each for (each,) in limits)])


def _cgroup_values(controller: str, *files: str) -> Iterator[list[int]]:
    """Of this process's cgroup and those above it, where they set a limit. Version 2 is ""."""
    with suppress(OSError):
        for line in _MEMBERSHIP.read_text().splitlines():
            _, controllers, own = line.split(":", 2)
            group = Path(own.lstrip("/"))
            for each in (group, *group.parents) if controller in controllers.split(",") else ():
                with suppress(OSError):
                    texts = [(_CGROUPS / controller / each / name).read_text() for name in files]
                    # No limit is "max" or -1.
                    if (words := " ".join(texts).split()) and all(map(str.isdecimal, words)):
                        yield [*map(int, words)]


def core_for_each(actors: int) -> bool:
    return actors <= usable_cores()


@contextmanager
def batch_scheduling(crowded: bool) -> Iterator[None]:
    """If crowded, this thread and those that it starts take no core from another when they wake.

    Otherwise every batch that arrives interrupts an actor, which then has to refill the caches.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and crowded:
            with suppress(OSError):
                if os.sched_getscheduler(0) == os.SCHED_OTHER:
                    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                    stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield
