"""What the fast-forward reads and sets in running chips, beside their state."""

from collections.abc import Mapping, Sequence
from typing import Any

import cython
import numpy as np

from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.fast_forward.journal import OPERATION_ROW, Table
from maiaray.emulator.sim.event_scheduler import EventScheduler
from maiaray.emulator.trace.records import WordBuffer

if not cython.compiled:
    from maiaray.emulator.chip.state_structs import LoopWatch

WATCH_WORDS = ("decoded", "weight", "mask", "least")


def watch_loops(chip: Chip, watches: Table | None) -> None:
    """Those of the first processor of each level. `watches` is by level and index register."""
    level = -1
    for at in range(chip.processor_count):
        processor = chip.processors + at
        processor.watches = cython.cast(LoopWatch, 0)
        if watches is not None and processor.level != level:
            level = processor.level
            watches[level, :, 0] = processor.decoded
            address = watches[level].ctypes.data
            processor.watches = cython.cast(LoopWatch, address)


def total_retired(chips: Sequence[Chip]) -> int:
    total = 0
    for chip in chips:
        total += chip.retired
    return total


def latest_clock_ps(scheduler: EventScheduler) -> int:
    latest_ps = 0
    for queue in scheduler.queues:
        latest_ps = max(latest_ps, queue.now_ps)
    return latest_ps


def take_operations(chips: Sequence[Chip]) -> bytes:
    words = WordBuffer()
    for chip in chips:
        chip.counters.take_operations(chip.chip, words)
    return words.drain()


def return_operations(chips: Mapping[int, Chip], rows: bytes) -> None:
    table: Any = np.frombuffer(bytearray(rows), np.int64).reshape(-1, len(OPERATION_ROW))
    for at in range(len(table)):
        chip = chips[table[at, 0]]
        chip.counters.add_operation(table[at, 1], table[at, 2:])
