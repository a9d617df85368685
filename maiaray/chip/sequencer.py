"""The dataflow rule: wait on up to two semaphores, run, signal up to two.

Subclasses say how long running takes: `Chip` for real, `Lookahead` at the very best.
"""

from array import array

from cython.cimports.maiaray.chip.rows import prefetch_later
from cython.cimports.maiaray.sim.pointers import prefetch_item

from maiaray.chip import rows
from maiaray.chip.control import ControlProcessor, EngineQueue
from maiaray.chip.interconnect import Interconnect
from maiaray.chip.listing import Listing
from maiaray.chip.registers import Registers
from maiaray.chip.rows import Row, Slot
from maiaray.isa.program import PLACE_BITS
from maiaray.sim.bandwidth import Route
from maiaray.sim.events import CHIP_PHASE, EventQueue, Handler, event_order

WAKE, FINISH, FIRST_SIGNAL, SECOND_SIGNAL, BURST = range(5)
"""An event's argument is a slot's or queue's index times 8, plus one of these."""

_WAKE, _FINISH, _FIRST_SIGNAL, _BURST = WAKE, FINISH, FIRST_SIGNAL, BURST
_MOVE, _RECEIVE = rows.MOVE, rows.RECEIVE
_PLACE_BITS = PLACE_BITS
_NO_THRESHOLD = 1 << 62
_QUEUE_LINES, _SLOT_LINES = 2, 4


class Sequencer(Handler):
    def __init__(self, chip: int, events: EventQueue, interconnect: Interconnect) -> None:
        self.chip = chip
        self.events = events
        self.interconnect = interconnect
        self.handler = events.register(self)
        self.order = event_order(CHIP_PHASE, chip, 0)
        self.takes_contested = True
        self.slots: list[Slot] = []
        self.spare: Slot | None = None

    def install(self, listing: Listing) -> None:
        """Build the processors, queues and semaphores that a program uses, and no others."""
        self.listing = listing
        self.queue_depth = listing.system.control.queue_depth
        self.processors: list[ControlProcessor] = []
        self.queues: list[EngineQueue] = []
        for place, level in listing.places:
            registers = Registers(listing.tables[level], listing.program.registers)
            stream = listing.streams[level]
            processor = ControlProcessor(place, stream, registers, len(self.queues), listing.system)
            self.processors.append(processor)
            for queue in listing.queues[level]:
                self.queues.append(EngineQueue(len(self.queues), processor, queue.lane))
        self.counts = array("q", listing.initial_counts)
        self.first_waiter = array("q", listing.initial_counts)
        self.last_waiter = array("q", listing.initial_counts)
        self.least_threshold = array("q", listing.initial_counts)

    def clear(self) -> None:
        for semaphore in range(len(self.counts)):
            self.first_waiter[semaphore] = -1
            self.least_threshold[semaphore] = _NO_THRESHOLD
        for queue in self.queues:
            queue.restart()
        self.spare = None
        self.signals_due = 0
        for slot in self.slots:
            slot.signal_due_ps[0] = -1
            slot.signal_due_ps[1] = -1
            self.recycle(slot)

    def at(self, time_ps: int, index: int, kind: int) -> None:
        self.order += 1
        self.events.schedule(time_ps, self.order, self.handler, (index << 3) | kind)

    def preview(self, argument: int) -> None:
        if argument & 7 == _WAKE:
            prefetch_item(self.queues, argument >> 3, _QUEUE_LINES)
        else:
            prefetch_item(self.slots, argument >> 3, _SLOT_LINES)

    def fire(self, argument: int) -> None:
        kind = argument & 7
        if kind == _WAKE:
            queue = self.queues[argument >> 3]
            queue.parked = False
            self.advance(queue)
            return
        slot = self.slots[argument >> 3]
        if kind == _FINISH:
            queue = self.queues[slot.queue]
            if not _MOVE <= slot.row.action <= _RECEIVE:
                queue.busy = False
            self.finish(queue, slot)
            self.advance(queue)
        elif kind == _BURST:
            queue = self.queues[slot.queue]
            self.burst(queue, slot)
            self.advance(queue)
        else:
            self.signal(slot, kind - _FIRST_SIGNAL)

    def issue(self, processor: ControlProcessor) -> None:
        """Run a control processor until a queue is full, it must wait, or its stream ends.

        It runs ahead of the event clock: each instruction carries the time of its issue.
        """
        processor.stalled_on = -1
        processor.halted = False
        processor.time_ps = max(processor.time_ps, self.events.now_ps)
        try:
            row = processor.upcoming()
            while row is not None:
                queue = self.queues[processor.first_queue + row.queue]
                if queue.length >= self.queue_depth:
                    processor.stalled_on = queue.index
                    return
                self.enqueue(processor, row, queue)
                processor.position += 1
                if row.halts:
                    processor.stalled_on = queue.index
                    processor.halted = True
                    return
                row = processor.upcoming()
        except ArithmeticError as error:
            message = f"{error} while working out an operand."
            raise self.listing.failure(self.chip, processor, message) from None

    def enqueue(self, processor: ControlProcessor, row: Row, queue: EngineQueue) -> None:
        registers = processor.registers
        processor.time_ps += processor.issue_ps
        processor.decoded += 1
        if not registers.value(row.valid):
            self.refuse(processor)
            return
        active = registers.value(row.active) != 0
        if not (active or row.waits or row.signals or row.halts):
            return
        slot = self.take(row)
        processor.issued += 1
        slot.identity = (processor.issued << _PLACE_BITS) | processor.place
        slot.issued_ps = processor.time_ps
        slot.active = active
        slot.done = False
        slot.released_by = -1
        slot.work = 0
        for each in range(row.waits):
            slot.wait_semaphore[each] = registers.value(row.wait_semaphore[each])
            slot.wait_threshold[each] = registers.value(row.wait_threshold[each])
            slot.wait_decrement[each] = registers.value(row.wait_decrement[each])
        for each in range(row.signals):
            slot.signal_semaphore[each] = registers.value(row.signal_semaphore[each])
            slot.signal_increment[each] = registers.value(row.signal_increment[each])
        if active:
            slot.work = registers.value(row.work)
            if _MOVE <= row.action <= _RECEIVE:
                slot.route = self.route(queue, row)
        self.prepare(slot, processor)
        queue.append(slot)
        if queue.unstarted is None:
            queue.unstarted = slot
            self.advance(queue)

    def route(self, queue: EngineQueue, row: Row) -> Route | None:
        source = queue.processor.registers.value(row.source_place)
        target = queue.processor.registers.value(row.target_place)
        if source != queue.route_source or target != queue.route_target:
            lane = queue.lane if row.action == _MOVE else -1
            queue.route = self.interconnect.route(queue.processor.place, lane, source, target)
            queue.route_source = source
            queue.route_target = target
        return queue.route

    def advance(self, queue: EngineQueue) -> None:
        """Start as many of a queue's instructions as can start now."""
        while not (queue.busy or queue.parked):
            slot = queue.unstarted
            if slot is None:
                return
            row = slot.row
            if row.drains and queue.oldest is not slot:
                return
            for each in range(row.waits):
                if self.counts[slot.wait_semaphore[each]] < slot.wait_threshold[each]:
                    self.park(queue, slot.wait_semaphore[each], slot.wait_threshold[each])
                    return
            earliest_ps = max(slot.issued_ps, queue.free_ps)
            if earliest_ps > self.events.now_ps:
                queue.parked = True
                slot.released_by = -1
                self.at(earliest_ps, queue.index, _WAKE)
                return
            for each in range(row.waits):
                if self.takes_contested or not row.wait_contested[each]:
                    self.counts[slot.wait_semaphore[each]] -= slot.wait_decrement[each]
            if queue.uncopied is not None:
                self.copy_next(queue, slot)
            prefetch_later(slot, _SLOT_LINES)
            queue.unstarted = slot.later
            slot.start_ps = self.events.now_ps
            slot.due_ps = slot.start_ps
            if slot.active:
                self.launch(queue, slot)
            else:
                self.finish(queue, slot)

    def park(self, queue: EngineQueue, semaphore: int, threshold: int) -> None:
        queue.parked = True
        queue.next_waiter = -1
        if self.first_waiter[semaphore] < 0:
            self.first_waiter[semaphore] = queue.index
        else:
            self.queues[self.last_waiter[semaphore]].next_waiter = queue.index
        self.last_waiter[semaphore] = queue.index
        self.least_threshold[semaphore] = min(self.least_threshold[semaphore], threshold)

    def finish(self, queue: EngineQueue, finished: Slot) -> None:
        finished.done = True
        slot = queue.oldest
        while slot is not None and slot.done:
            queue.remove_oldest(slot)
            self.retire(queue, slot)
            queue.last_retired = slot.identity
            for each in range(slot.row.signals):
                latency_ps = queue.processor.signal_ps[slot.row.signal_remote[each]]
                slot.signal_due_ps[each] = self.events.now_ps + latency_ps
                self.signals_due += 1
                self.order += 1
                argument = (slot.index << 3) | (_FIRST_SIGNAL + each)
                self.events.schedule_soon(
                    slot.signal_due_ps[each], self.order, self.handler, argument
                )
            if slot.row.signals == 0:
                self.recycle(slot)
            slot = queue.oldest
        processor = queue.processor
        if processor.stalled_on == queue.index and not (processor.halted and queue.length):
            if processor.time_ps <= self.events.now_ps:
                processor.resumed_by = queue.last_retired
            self.issue(processor)

    def signal(self, slot: Slot, which: int) -> None:
        """Another chip's semaphores are numbered from (its rank + 1) times our count."""
        semaphore, count = slot.signal_semaphore[which], len(self.counts)
        amount, signaller = slot.signal_increment[which], slot.identity
        slot.signal_due_ps[which] = -1
        self.signals_due -= 1
        if slot.signal_due_ps[1 - which] < 0:
            self.recycle(slot)
        if semaphore < count:
            self.increment(semaphore, amount, signaller)
        else:
            self.export_signal(semaphore // count - 1, semaphore % count, amount)

    def increment(self, semaphore: int, amount: int, signaller: int) -> None:
        """Retries the semaphore's waiters in the order in which they came."""
        self.counts[semaphore] += amount
        if self.counts[semaphore] < self.least_threshold[semaphore]:
            return
        waiter = self.first_waiter[semaphore]
        self.first_waiter[semaphore] = -1
        self.least_threshold[semaphore] = _NO_THRESHOLD
        while waiter >= 0:
            queue = self.queues[waiter]
            waiter = queue.next_waiter
            queue.parked = False
            if queue.unstarted is not None:
                queue.unstarted.released_by = signaller
            self.advance(queue)

    def take(self, row: Row) -> Slot:
        slot = self.spare
        if slot is None:
            slot = Slot(len(self.slots), row)
            self.slots.append(slot)
        else:
            self.spare = slot.later
            slot.row = row
        return slot

    def recycle(self, slot: Slot) -> None:
        slot.later = self.spare
        self.spare = slot

    def export_signal(self, peer: int, semaphore: int, amount: int) -> None:
        """A signal leaves for another chip."""

    def copy_next(self, queue: EngineQueue, slot: Slot) -> None:
        """Put a copy of the queue's `uncopied` after a slot that starts."""

    def refuse(self, processor: ControlProcessor) -> None:
        """The processor's next instruction breaks a requirement."""

    def prepare(self, slot: Slot, processor: ControlProcessor) -> None:
        """A slot is being issued."""

    def launch(self, queue: EngineQueue, slot: Slot) -> None:
        """A slot starts: schedule its FINISH, and mark the queue busy if it holds the engine."""

    def burst(self, queue: EngineQueue, slot: Slot) -> None:
        """A move's next piece is due."""

    def retire(self, queue: EngineQueue, slot: Slot) -> None:
        """A slot and all before it in its queue are done."""
