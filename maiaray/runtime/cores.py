"""How actors share the cores of one machine."""

import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress


def core_for_each(actors: int) -> bool:
    return actors <= (os.cpu_count() or 1)


@contextmanager
def waiting_its_turn(crowded: bool) -> Iterator[None]:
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
