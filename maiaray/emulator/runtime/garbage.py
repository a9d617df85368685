"""When Python's cycle collector runs: never during a launch, where it took a fifth of the time."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

_GROWTH = 1.5
"""A collection costs in proportion to the heap, so this keeps its share of the time small."""

_RUNS = count()
_live_blocks = 0


@contextmanager
def collector_paused() -> Iterator[None]:
    was_enabled = gc.isenabled()
    # A command collects nothing itself, and an earlier run's chips lie in cycles with their memory.
    if next(_RUNS) and not was_enabled:
        gc.collect(0)
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def collect_between_launches(is_first: bool) -> None:
    """Building and dropping programs leaves cycles behind, though running them does not."""
    global _live_blocks  # noqa: PLW0603
    if not is_first:
        if gc.isenabled() or sys.getallocatedblocks() < _GROWTH * _live_blocks:
            return
        gc.collect()
    _live_blocks = sys.getallocatedblocks()
