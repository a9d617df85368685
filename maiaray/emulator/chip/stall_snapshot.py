"""What is left in a chip that has stopped, as plain Python objects."""

from typing import NamedTuple

import cython

from maiaray.emulator.chip.sequencer import Sequencer

if not cython.compiled:
    from maiaray.emulator.chip.microcode_structs import STOP
    from maiaray.emulator.chip.state_structs import QueueEntry


class Issued(NamedTuple):
    instruction: int
    started: bool
    done: bool
    peer: int
    waits: list[tuple[int, int]]
    """Semaphores and their thresholds."""
    signals: list[tuple[int, int]]
    """Semaphores and their increments."""


class HeldQueue(NamedTuple):
    number: int
    place: int
    issued: list[Issued]


class HeldProcessor(NamedTuple):
    number: int
    place: int
    instruction: int
    stalled_on: int
    halted: bool


def held_queues(chip: Sequencer) -> list[HeldQueue]:
    found = []
    for at in range(chip.queue_count):
        queue, issued, started = chip.queues + at, [], True
        entry = queue.oldest
        while entry:
            started = started and entry != queue.unstarted
            issued.append(_issued(entry, started))
            entry = entry.later
        if issued:
            found.append(HeldQueue(at, queue.processor.place, issued))
    return found


def held_processors(chip: Sequencer) -> list[HeldProcessor]:
    found = []
    for at in range(chip.processor_count):
        processor = chip.processors + at
        if processor.stalled_on >= 0 and processor.step.code != STOP:
            place, instruction = chip.locate(processor)
            found.append(
                HeldProcessor(at, place, instruction, processor.stalled_on, processor.halted)
            )
    return found


def _issued(entry: QueueEntry, started: bool) -> Issued:
    row = entry.row
    waits = [(entry.wait_semaphore[each], entry.wait_threshold[each]) for each in range(row.waits)]
    signals = [
        (entry.signal_semaphore[each], entry.signal_increment[each]) for each in range(row.signals)
    ]
    return Issued(row.index, started, bool(entry.done), entry.peer, waits, signals)
