"""The memory of a chip's control processors, queues, semaphores and slots."""

import cython

from maiaray.emulator.chip.listing import Listing
from maiaray.emulator.sim.events import EventQueue, Handler

if not cython.compiled:
    from ctypes import memset

    from maiaray.emulator.chip.rows import Numbers
    from maiaray.emulator.chip.state import (
        FORESEEN,
        EngineQueue,
        Processor,
        ProcessorFields,
        QueueEntry,
        QueueFields,
        Semaphore,
        SemaphoreFields,
        SlotFields,
        Slots,
    )
    from maiaray.emulator.sim.pointers import Address

_SLOTS_AT_A_TIME = 8


class Units(Handler):
    def __init__(self, events: EventQueue) -> None:
        self.events = events
        self.events.register(self)
        self.spare: QueueEntry = cython.cast(QueueEntry, 0)
        self._slot_runs: list[int] = []
        self._room_bytes = 0

    def install(self, listing: Listing) -> None:
        """Lay out those that a program uses, and no others."""
        self.listing = listing
        self.queue_depth = listing.system.control.queue_depth
        self.processor_count, self.queue_count = len(listing.places), listing.queue_count
        self.word_count, self.semaphore_count = listing.word_count, len(listing.initial_counts)
        size_bytes = (
            self.processor_count * cython.sizeof(ProcessorFields)
            + self.queue_count * cython.sizeof(QueueFields)
            + self.word_count * 8
        )
        whole_bytes = (
            size_bytes
            + self.semaphore_count * cython.sizeof(SemaphoreFields)
            + self.queue_count * FORESEEN * cython.sizeof(QueueEntry)
        )
        if whole_bytes > self._room_bytes or not self.processors:
            self._room_bytes = max(whole_bytes, 2 * self._room_bytes)
            room = self.events.arena.take(self._room_bytes)
            self.processors: Processor = cython.cast(Processor, room)
        memset(cython.cast(Address, self.processors), 0, whole_bytes)
        self.queues: EngineQueue = cython.cast(EngineQueue, self.processors + self.processor_count)
        self.semaphores: Semaphore = cython.cast(Semaphore, self.queues + self.queue_count)
        self.words: Numbers = cython.cast(Numbers, self.semaphores + self.semaphore_count)
        self.events.footprint.add(self.processors, size_bytes - self.word_count * 8)
        self.events.footprint.add(self.words, self.word_count * 8)
        rings: Slots = cython.cast(Slots, cython.address(self.words[self.word_count]))
        first_word = first_queue = 0
        for number in range(self.processor_count):
            processor, place = self.processors + number, listing.places[number]
            processor.place, processor.level, processor.clock_hz, processor.issue_ps = place[:4]
            processor.signal_ps = place.signal_ps
            code = listing.codes[processor.level]
            processor.rows, processor.formulas = code.rows, code.formulas
            processor.words = cython.cast(Numbers, cython.address(self.words[first_word]))
            processor.word_count = code.word_count
            processor.queues = self.queues + first_queue
            first_word += code.word_count
            for _, _, lane in listing.queues[processor.level]:
                queue = self.queues + first_queue
                queue.processor, queue.index, queue.lane = processor, first_queue, lane
                queue.coming = cython.cast(Slots, cython.address(rings[first_queue * FORESEEN]))
                first_queue += 1

    def add_slots(self) -> None:
        room = self.events.arena.take(_SLOTS_AT_A_TIME * cython.sizeof(SlotFields))
        self._slot_runs.append(cython.cast(cython.size_t, room))
        self._free(cython.cast(QueueEntry, room))

    def free_slots(self) -> None:
        self.spare = cython.cast(QueueEntry, 0)
        for address in self._slot_runs:
            self._free(cython.cast(QueueEntry, address))

    def count(self, semaphore: int) -> int:
        if not 0 <= semaphore < self.semaphore_count:
            raise IndexError(f"there is no semaphore {semaphore}")
        return self.semaphores[semaphore].count

    def locate(self, processor: Processor) -> tuple[int, int]:
        """Its place, and the instruction that it is at."""
        code = self.listing.codes[processor.level]
        return processor.place, code.instruction(processor.step)

    def _free(self, first: QueueEntry) -> None:
        for at in range(_SLOTS_AT_A_TIME - 1, -1, -1):
            first[at].later = self.spare
            self.spare = first + at
