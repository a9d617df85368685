"""Allocates the structs of a chip's control processors, queues, semaphores and queue entries."""

import cython

from maiaray.emulator.chip.executable import Executable
from maiaray.emulator.sim.events import EventQueue, Handler

if not cython.compiled:
    from ctypes import memset

    from maiaray.emulator.chip.microcode_structs import Numbers
    from maiaray.emulator.chip.state_structs import (
        PREFETCH_RING,
        Entries,
        EntryFields,
        Processor,
        ProcessorFields,
        QueueEntry,
        QueueFields,
        QueueState,
        SemaphoreFields,
        SemaphoreState,
    )
    from maiaray.emulator.sim.pointers import GUARD_BYTES, Address, poison, unpoison

_ENTRIES_AT_A_TIME = 8


class UnitStorage(Handler):
    def __init__(self, events: EventQueue) -> None:
        self.events = events
        self.events.register(self)
        self.spare: QueueEntry = cython.cast(QueueEntry, 0)
        self._entry_runs: list[int] = []
        self._room = self._room_bytes = self._unused = 0

    def install(self, executable: Executable) -> None:
        """Allocate structs for only the units that a program uses."""
        self.executable = executable
        self.queue_depth = executable.system.control.queue_depth
        self.processor_count, self.queue_count = len(executable.places), executable.queue_count
        self.semaphore_count, word_bytes = len(executable.initial_counts), 8 * executable.word_count
        processor_bytes = self.processor_count * cython.sizeof(ProcessorFields)
        queue_bytes = self.queue_count * cython.sizeof(QueueFields)
        semaphore_bytes = self.semaphore_count * cython.sizeof(SemaphoreFields)
        ring_bytes = self.queue_count * PREFETCH_RING * cython.sizeof(QueueEntry)
        self._reserve(ring_bytes + processor_bytes + queue_bytes + semaphore_bytes + word_bytes)
        rings: Entries = cython.cast(Entries, self._carve(ring_bytes))
        self.processors: Processor = cython.cast(Processor, self._carve(processor_bytes))
        self.queues: QueueState = cython.cast(QueueState, self._carve(queue_bytes))
        self.semaphores: SemaphoreState = cython.cast(SemaphoreState, self._carve(semaphore_bytes))
        self.events.footprint.add(self.processors, processor_bytes + queue_bytes)
        self.events.footprint.add(cython.cast(Address, self._unused), word_bytes)
        first_queue = 0
        for number in range(self.processor_count):
            processor, place = self.processors + number, executable.places[number]
            processor.place, processor.level, processor.clock_hz, processor.issue_ps = place[:4]
            processor.signal_ps = place.signal_ps
            code = executable.codes[processor.level]
            processor.rows, processor.formulas = code.rows, code.formulas
            processor.words = cython.cast(Numbers, self._carve(8 * code.word_count))
            processor.word_count = code.word_count
            processor.queues = self.queues + first_queue
            for _, _, lane in executable.queues[processor.level]:
                queue = self.queues + first_queue
                queue.processor, queue.index, queue.lane = processor, first_queue, lane
                queue.upcoming = cython.cast(
                    Entries, cython.address(rings[first_queue * PREFETCH_RING])
                )
                first_queue += 1

    def add_entries(self) -> None:
        room = self.events.arena.take(_ENTRIES_AT_A_TIME * cython.sizeof(EntryFields))
        self._entry_runs.append(cython.cast(cython.size_t, room))
        self._free(cython.cast(QueueEntry, room))

    def free_entries(self) -> None:
        self.spare = cython.cast(QueueEntry, 0)
        for address in self._entry_runs:
            self._free(cython.cast(QueueEntry, address))

    def count(self, semaphore: int) -> int:
        if not 0 <= semaphore < self.semaphore_count:
            raise IndexError(f"there is no semaphore {semaphore}")
        return self.semaphores[semaphore].count

    def locate(self, processor: Processor) -> tuple[int, int]:
        """Its place, and the instruction that it is at."""
        code = self.executable.codes[processor.level]
        return processor.place, code.instruction(processor.step)

    def _reserve(self, size_bytes: int) -> None:
        """One block, reused from program to program, since the arena frees nothing."""
        size_bytes += (4 + self.processor_count) * GUARD_BYTES
        if size_bytes > self._room_bytes or not self._room:
            self._room_bytes = max(size_bytes, 2 * self._room_bytes)
            self._room = cython.cast(cython.size_t, self.events.arena.take(self._room_bytes))
        self._unused = self._room
        poison(cython.cast(Address, self._room), self._room_bytes)

    def _carve(self, size_bytes: int) -> Address:
        start = cython.cast(Address, self._unused)
        self._unused += size_bytes + GUARD_BYTES
        unpoison(start, size_bytes)
        memset(start, 0, size_bytes)
        return start

    def _free(self, first: QueueEntry) -> None:
        for at in range(_ENTRIES_AT_A_TIME - 1, -1, -1):
            first[at].later = self.spare
            self.spare = first + at
