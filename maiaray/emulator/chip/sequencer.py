"""The dataflow rule: wait on up to two semaphores, run, signal up to two.

Subclasses say how long running takes: `Chip` for real, `Lookahead` at the very best.
"""

import cython

from maiaray.emulator.chip.route_table import RouteTable
from maiaray.emulator.chip.units import Units
from maiaray.emulator.isa.program import PLACE_BITS
from maiaray.emulator.sim.events import CHIP_PHASE, EventQueue, event_order

if not cython.compiled:
    from maiaray.emulator.chip.control import reach_row
    from maiaray.emulator.chip.rows import MOVE, RECEIVE, Row, value_of
    from maiaray.emulator.chip.state import (
        BURST,
        FINISH,
        FIRST_SIGNAL,
        FORESEEN,
        WAKE,
        EngineQueue,
        Processor,
        QueueEntry,
        Semaphore,
        SlotFields,
        foresee,
    )
    from maiaray.emulator.sim.pointers import Address, prefetch

_PLACE_BITS = PLACE_BITS
_NO_THRESHOLD = 1 << 62


class Sequencer(Units):
    def __init__(self, chip: int, events: EventQueue, roads: RouteTable) -> None:
        Units.__init__(self, events)
        self.chip = chip
        self.roads = roads
        self.order = event_order(CHIP_PHASE, chip, 0)
        self.takes_contested = True
        self.outstanding = 0
        """Instructions that are in a queue, or have signals on their way."""

    def clear(self) -> None:
        for at in range(self.semaphore_count):
            self.semaphores[at].first_waiter = cython.cast(EngineQueue, 0)
            self.semaphores[at].least_threshold = _NO_THRESHOLD
        for at in range(self.queue_count):
            queue = self.queues + at
            queue.oldest = queue.unstarted = queue.newest = queue.uncopied = cython.cast(
                QueueEntry, 0
            )
            queue.length = queue.free_ps = queue.appended = queue.started = 0
            queue.busy = queue.parked = False
            queue.last_retired = -1
        if self.outstanding:
            self.outstanding = 0
            self.free_slots()

    def at(self, time_ps: int, subject: Address, kind: int) -> None:
        self.order += 1
        self.events.schedule(
            time_ps, self.order, self, cython.cast(cython.Py_ssize_t, subject) | kind
        )

    def preview(self, argument: int) -> None:
        prefetch(cython.cast(Address, argument & ~7), cython.sizeof(SlotFields))

    def fire(self, argument: int) -> None:
        kind = argument & 7
        slot: QueueEntry = cython.cast(QueueEntry, argument - kind)
        if kind == FINISH:
            queue = slot.queue
            prefetch(queue.unstarted, cython.sizeof(SlotFields))
            if not MOVE <= slot.row.action <= RECEIVE:
                queue.busy = False
            self.finish(queue, slot)
            self.advance(queue)
        elif kind == WAKE:
            queue = cython.cast(EngineQueue, argument - kind)
            queue.parked = False
            self.advance(queue)
        elif kind == BURST:
            queue = slot.queue
            self.burst(queue, slot)
            self.advance(queue)
        else:
            self.signal(slot, kind - FIRST_SIGNAL)

    def issue(self, processor: Processor) -> None:
        """Run a control processor until a queue is full, it must wait, or its program ends.

        It runs ahead of the event clock: each instruction carries the time of its issue.
        """
        processor.stalled_on = -1
        processor.halted = False
        processor.time_ps = max(processor.time_ps, self.events.now_ps)
        try:
            while True:
                if processor.words[processor.word_count - 1] < 0:
                    self.renew_credit(processor.place)
                self.fill_queues(processor)
                if processor.halted or processor.words[processor.word_count - 1] >= 0:
                    break
        except ArithmeticError as error:
            message = f"{error} while working out an operand."
            raise self.listing.failure(self.chip, *self.locate(processor), message) from None

    def fill_queues(self, processor: Processor) -> None:
        while not processor.halted and reach_row(processor):
            row = processor.rows + processor.step.target
            queue = processor.queues + row.queue
            if queue.length >= self.queue_depth:
                processor.stalled_on = queue.index
                break
            processor.time_ps += processor.issue_ps
            processor.decoded += 1
            if not value_of(processor.words, row.valid):
                self.refuse(processor)
            active = value_of(processor.words, row.active) != 0
            if active or row.waits or row.signals or row.halts:
                self.enqueue(processor, row, queue, active)
            processor.step += 1
            if row.halts:
                processor.stalled_on = queue.index
                processor.halted = True
                # A load may settle the work of a loop that has already begun.
                processor.words[processor.word_count - 1] -= 1

    def enqueue(self, processor: Processor, row: Row, queue: EngineQueue, active: bool) -> None:
        words, slot = processor.words, self.take(row)
        processor.issued += 1
        slot.identity = (processor.issued << _PLACE_BITS) | processor.place
        slot.issued_ps = processor.time_ps
        slot.active = active
        slot.done = False
        slot.released_by = -1
        # Both, used or not: a loop over those in use could not be predicted.
        for each in range(2):
            semaphore = value_of(words, row.wait_semaphore[each])
            if not 0 <= semaphore < self.semaphore_count and each < row.waits:
                raise IndexError(f"there is no semaphore {semaphore}")
            slot.wait_semaphore[each] = semaphore
            slot.wait_threshold[each] = value_of(words, row.wait_threshold[each])
            slot.wait_decrement[each] = value_of(words, row.wait_decrement[each])
            slot.signal_semaphore[each] = value_of(words, row.signal_semaphore[each])
            slot.signal_increment[each] = value_of(words, row.signal_increment[each])
        slot.work = value_of(words, row.work) if active else 0
        if active and MOVE <= row.action <= RECEIVE:
            source, target = value_of(words, row.source_place), value_of(words, row.target_place)
            if source != queue.route_source or target != queue.route_target or not queue.route:
                lane = queue.lane if row.action == MOVE else -1
                queue.route = self.roads.route(processor.place, lane, source, target)
                queue.route_source, queue.route_target = source, target
            slot.route = queue.route
        self.prepare(slot, processor)
        append(queue, slot)
        if not queue.unstarted:
            queue.unstarted = slot
            self.advance(queue)

    def advance(self, queue: EngineQueue) -> None:
        """Start as many of a queue's instructions as can start now."""
        while not (queue.busy or queue.parked) and self.may_start(queue, queue.unstarted):
            slot = queue.unstarted
            for each in range(slot.row.waits):
                if self.takes_contested or not slot.row.wait_contested[each]:
                    self.semaphores[slot.wait_semaphore[each]].count -= slot.wait_decrement[each]
            if queue.uncopied:
                self.copy_next(queue, slot)
            queue.unstarted = slot.later
            queue.started = (queue.started + 1) % FORESEEN
            # A chip's full queues are larger than a core's cache.
            prefetch(slot.later, cython.sizeof(SlotFields))
            foresee(queue, 3)
            slot.start_ps = slot.due_ps = self.events.now_ps
            if slot.active:
                self.launch(queue, slot)
            else:
                self.finish(queue, slot)

    def may_start(self, queue: EngineQueue, slot: QueueEntry) -> bool:
        """If not, see to it that the queue is tried again."""
        if not slot or (slot.row.drains and queue.oldest != slot):
            return False
        for each in range(slot.row.waits):
            semaphore = self.semaphores + slot.wait_semaphore[each]
            if semaphore.count < slot.wait_threshold[each]:
                self.park(queue, semaphore, slot.wait_threshold[each])
                return False
        earliest_ps = max(slot.issued_ps, queue.free_ps)
        if earliest_ps > self.events.now_ps:
            queue.parked = True
            slot.released_by = -1
            self.at(earliest_ps, queue, WAKE)
            return False
        return True

    def park(self, queue: EngineQueue, semaphore: Semaphore, threshold: int) -> None:
        queue.parked = True
        queue.next_waiter = cython.cast(EngineQueue, 0)
        if semaphore.first_waiter:
            semaphore.last_waiter.next_waiter = queue
        else:
            semaphore.first_waiter = queue
            if not semaphore.last_waiter:
                self.events.footprint.add(semaphore, 1)
        semaphore.last_waiter = queue
        semaphore.least_threshold = min(semaphore.least_threshold, threshold)

    def finish(self, queue: EngineQueue, finished: QueueEntry) -> None:
        finished.done = True
        slot, processor = queue.oldest, queue.processor
        while slot != queue.unstarted and slot.done:
            queue.oldest = slot.later
            if not slot.later:
                queue.newest = slot.later
            queue.length -= 1
            self.retire(queue, slot)
            queue.last_retired = slot.identity
            slot.signals_due = slot.row.signals
            for each in range(slot.row.signals):
                due_ps = self.events.now_ps + processor.signal_ps[slot.row.signal_remote[each]]
                self.order += 1
                argument = cython.cast(cython.Py_ssize_t, slot) | (FIRST_SIGNAL + each)
                self.events.schedule_soon(due_ps, self.order, self, argument)
            if not slot.signals_due:
                self.recycle(slot)
            slot = queue.oldest
        if processor.stalled_on == queue.index and not (processor.halted and queue.length):
            if processor.time_ps <= self.events.now_ps:
                processor.resumed_by = queue.last_retired
            self.issue(processor)

    def signal(self, slot: QueueEntry, which: int) -> None:
        """Another chip's semaphores are numbered from (its rank + 1) times our count."""
        semaphore, count = slot.signal_semaphore[which], self.semaphore_count
        amount, signaller = slot.signal_increment[which], slot.identity
        slot.signals_due -= 1
        if not slot.signals_due:
            self.recycle(slot)
        if 0 <= semaphore < count:
            self.increment(self.semaphores + semaphore, amount, signaller)
        elif semaphore > 0:
            self.export_signal(semaphore // count - 1, semaphore % count, amount)
        else:
            raise IndexError(f"there is no semaphore {semaphore}")

    def increment(self, semaphore: Semaphore, amount: int, signaller: int) -> None:
        """Retries the semaphore's waiters in the order in which they came."""
        semaphore.count += amount
        if semaphore.count >= semaphore.least_threshold:
            waiter = semaphore.first_waiter
            semaphore.first_waiter = cython.cast(EngineQueue, 0)
            semaphore.least_threshold = _NO_THRESHOLD
            while waiter:
                queue, waiter = waiter, waiter.next_waiter
                queue.parked = False
                if queue.unstarted:
                    queue.unstarted.released_by = signaller
                self.advance(queue)

    def take(self, row: Row) -> QueueEntry:
        if not self.spare:
            self.add_slots()
        slot = self.spare
        self.spare = slot.later
        prefetch(self.spare, cython.sizeof(SlotFields))
        self.outstanding += 1
        slot.row = row
        return slot

    def recycle(self, slot: QueueEntry) -> None:
        slot.later = self.spare
        self.spare = slot
        self.outstanding -= 1

    def export_signal(self, peer: int, semaphore: int, amount: int) -> None:
        """A signal leaves for another chip."""

    def copy_next(self, queue: EngineQueue, slot: QueueEntry) -> None:
        """Put a copy of the queue's `uncopied` after a slot that starts."""

    def refuse(self, processor: Processor) -> None:
        """Raise an error: the processor's next instruction breaks a requirement."""

    def renew_credit(self, place: int) -> None:
        """Its processor has just begun a loop or ended a load. Give it more credit, or raise."""

    def prepare(self, slot: QueueEntry, processor: Processor) -> None:
        """A slot is being issued."""

    def launch(self, queue: EngineQueue, slot: QueueEntry) -> None:
        """A slot starts: schedule its FINISH, and mark the queue busy if it holds the engine."""

    def burst(self, queue: EngineQueue, slot: QueueEntry) -> None:
        """A move's next piece is due."""

    def retire(self, queue: EngineQueue, slot: QueueEntry) -> None:
        """A slot and all before it in its queue are done."""


def append(queue: EngineQueue, slot: QueueEntry) -> None:
    slot.later = cython.cast(QueueEntry, 0)
    slot.queue = queue
    if queue.newest:
        queue.newest.later = slot
    else:
        queue.oldest = slot
    queue.newest = slot
    queue.length += 1
    queue.coming[queue.appended] = slot
    queue.appended = (queue.appended + 1) % FORESEEN
