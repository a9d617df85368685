"""The dataflow rule: wait on up to two semaphores, run, signal up to two.

Subclasses say how long an instruction takes: `Chip` its modelled time, `Lookahead` a lower bound.
"""

import cython

from maiaray.emulator.chip.route_table import RouteTable
from maiaray.emulator.chip.unit_storage import UnitStorage
from maiaray.emulator.isa.program import PLACE_BITS
from maiaray.emulator.sim.events import CHIP_PHASE, EventQueue, event_order

if not cython.compiled:
    from maiaray.emulator.chip.control_processor import reach_row
    from maiaray.emulator.chip.microcode_structs import MOVE, RECEIVE, CodeRow, value_of
    from maiaray.emulator.chip.state_structs import (
        BURST,
        FINISH,
        FIRST_SIGNAL,
        PREFETCH_RING,
        WAKE,
        EntryFields,
        Processor,
        QueueEntry,
        QueueState,
        SemaphoreState,
        note_retirement,
        prefetch_entry,
        retirement_ps,
    )
    from maiaray.emulator.sim.pointers import Address, prefetch

_PLACE_BITS = PLACE_BITS
_NO_THRESHOLD = 1 << 62


class Sequencer(UnitStorage):
    def __init__(self, chip: int, events: EventQueue, route_table: RouteTable) -> None:
        UnitStorage.__init__(self, events)
        self.chip = chip
        self.route_table = route_table
        self.order = event_order(CHIP_PHASE, chip, 0)
        self.takes_contested = True
        self.defers = False
        self.outstanding = 0
        """Instructions that are in a queue, or have signals on their way."""

    def defer(self, queue_depth: int) -> None:
        """From now on, decode an instruction only when a queue would otherwise run out.

        Full queues are most of a chip's memory. An instruction that joins a queue behind an
        unstarted one has no effect yet, and its time of issue follows from when its slot came free,
        so all times and the order of events stay. `resumed_by` does not.
        """
        self.defers = queue_depth <= PREFETCH_RING

    def catch_up(self) -> None:
        """Decode all that has been deferred. Whoever reads queues or processors calls it first."""
        for at in range(self.processor_count):
            while self.processors[at].deferred:
                self.decode(self.processors + at)

    def clear(self) -> None:
        for at in range(self.processor_count):
            self.processors[at].starved, self.processors[at].deferred = 0, False
        for at in range(self.semaphore_count):
            self.semaphores[at].first_waiter = cython.cast(QueueState, 0)
            self.semaphores[at].least_threshold = _NO_THRESHOLD
        for at in range(self.queue_count):
            queue = self.queues + at
            queue.oldest = queue.unstarted = queue.newest = queue.uncopied = cython.cast(
                QueueEntry, 0
            )
            queue.length = queue.free_ps = queue.appended = queue.started = 0
            queue.busy = queue.parked = False
            queue.last_retired = -1
            queue.processor.starved += 1
        if self.outstanding:
            self.outstanding = 0
            self.free_entries()

    def at(self, time_ps: int, subject: Address, kind: int) -> None:
        self.order += 1
        self.events.schedule(
            time_ps, self.order, self, cython.cast(cython.Py_ssize_t, subject) | kind
        )

    def preview(self, argument: int) -> None:
        prefetch(cython.cast(Address, argument & ~7), cython.sizeof(EntryFields))

    def fire(self, argument: int) -> None:
        kind = argument & 7
        entry: QueueEntry = cython.cast(QueueEntry, argument - kind)
        if kind == FINISH:
            queue = entry.queue
            prefetch(queue.unstarted, cython.sizeof(EntryFields))
            if not MOVE <= entry.row.action <= RECEIVE:
                queue.busy = False
            self.finish(queue, entry)
            self.advance(queue)
        elif kind == WAKE:
            queue = cython.cast(QueueState, argument - kind)
            queue.parked = False
            self.advance(queue)
        elif kind == BURST:
            queue = entry.queue
            self.burst(queue, entry)
            self.advance(queue)
        else:
            self.signal(entry, kind - FIRST_SIGNAL)

    def issue(self, processor: Processor) -> None:
        """Run a control processor until a queue is full, it must wait, or its program ends.

        It runs ahead of the event clock: each instruction carries the time of its issue.
        """
        processor.stalled_on = -1
        processor.halted = False
        processor.time_ps = max(processor.time_ps, self.events.now_ps)
        self.decode(processor)

    def decode(self, processor: Processor) -> None:
        processor.deferred = False
        try:
            while True:
                if processor.words[processor.word_count - 1] < 0:
                    self.renew_credit(processor.place)
                self.fill_queues(processor)
                if processor.halted or processor.words[processor.word_count - 1] >= 0:
                    break
        except ArithmeticError as error:
            message = f"{error} while working out an operand."
            raise self.executable.failure(self.chip, *self.locate(processor), message) from None
        if processor.turned:
            self.report_turn(processor)

    def fill_queues(self, processor: Processor) -> None:
        while not processor.halted and reach_row(processor):
            row = processor.rows + processor.step.target
            queue = processor.queues + row.queue
            if queue.length >= self.queue_depth:
                processor.stalled_on = queue.index
                break
            if self.defers:
                freed_ps = retirement_ps(queue, self.queue_depth - queue.length)
                processor.time_ps = max(processor.time_ps, freed_ps)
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
            elif self.defers and not (processor.starved or processor.watches):
                processor.deferred = True
                break

    def enqueue(self, processor: Processor, row: CodeRow, queue: QueueState, active: bool) -> None:
        words, entry = processor.words, self.take(row)
        processor.issued += 1
        entry.identity = (processor.issued << _PLACE_BITS) | processor.place
        entry.issued_ps = processor.time_ps
        entry.active = active
        entry.done = False
        entry.released_by = -1
        # Both, even if unused: the CPU could not predict a loop over only those in use.
        for each in range(2):
            semaphore = value_of(words, row.wait_semaphore[each])
            if not 0 <= semaphore < self.semaphore_count and each < row.waits:
                raise IndexError(f"there is no semaphore {semaphore}")
            entry.wait_semaphore[each] = semaphore
            entry.wait_threshold[each] = value_of(words, row.wait_threshold[each])
            entry.wait_decrement[each] = value_of(words, row.wait_decrement[each])
            entry.signal_semaphore[each] = value_of(words, row.signal_semaphore[each])
            entry.signal_increment[each] = value_of(words, row.signal_increment[each])
        entry.work = value_of(words, row.work) if active else 0
        if active and MOVE <= row.action <= RECEIVE:
            source, target = value_of(words, row.source_place), value_of(words, row.target_place)
            if source != queue.route_source or target != queue.route_target or not queue.route:
                lane = queue.lane if row.action == MOVE else -1
                queue.route = self.route_table.route(processor.place, lane, source, target)
                queue.route_source, queue.route_target = source, target
            entry.route = queue.route
        self.prepare(entry, processor)
        append(queue, entry)
        if not self.defers:
            queue.upcoming[queue.appended] = entry
            queue.appended = (queue.appended + 1) % PREFETCH_RING
        if not queue.unstarted:
            queue.unstarted = entry
            processor.starved -= 1
            self.advance(queue)

    def advance(self, queue: QueueState) -> None:
        """Start as many of a queue's instructions as can start now."""
        while not (queue.busy or queue.parked) and self.may_start(queue, queue.unstarted):
            entry = queue.unstarted
            for each in range(entry.row.waits):
                if self.takes_contested or not entry.row.wait_contested[each]:
                    self.semaphores[entry.wait_semaphore[each]].count -= entry.wait_decrement[each]
            if queue.uncopied:
                self.copy_next(queue, entry)
            while not entry.later and queue.processor.deferred:
                self.decode(queue.processor)
            queue.unstarted = entry.later
            if not entry.later:
                queue.processor.starved += 1
            # A chip's full queues are larger than a core's cache.
            prefetch(entry.later, cython.sizeof(EntryFields))
            if not self.defers:
                queue.started = (queue.started + 1) % PREFETCH_RING
                prefetch_entry(queue, 3)
            entry.start_ps = entry.due_ps = self.events.now_ps
            if entry.active:
                self.launch(queue, entry)
            else:
                self.finish(queue, entry)

    def may_start(self, queue: QueueState, entry: QueueEntry) -> bool:
        """If it returns False, it has arranged for the queue to be tried again."""
        if not entry or (entry.row.drains and queue.oldest != entry):
            return False
        for each in range(entry.row.waits):
            semaphore = self.semaphores + entry.wait_semaphore[each]
            if semaphore.count < entry.wait_threshold[each]:
                self.park(queue, semaphore, entry.wait_threshold[each])
                return False
        earliest_ps = max(entry.issued_ps, queue.free_ps)
        if earliest_ps > self.events.now_ps:
            queue.parked = True
            entry.released_by = -1
            self.at(earliest_ps, queue, WAKE)
            return False
        return True

    def park(self, queue: QueueState, semaphore: SemaphoreState, threshold: int) -> None:
        queue.parked = True
        queue.next_waiter = cython.cast(QueueState, 0)
        if semaphore.first_waiter:
            semaphore.last_waiter.next_waiter = queue
        else:
            semaphore.first_waiter = queue
            if not semaphore.last_waiter:
                self.events.footprint.add(semaphore, 1)
        semaphore.last_waiter = queue
        semaphore.least_threshold = min(semaphore.least_threshold, threshold)

    def finish(self, queue: QueueState, finished: QueueEntry) -> None:
        finished.done = True
        entry, processor = queue.oldest, queue.processor
        while entry != queue.unstarted and entry.done:
            queue.oldest = entry.later
            if not entry.later:
                queue.newest = entry.later
            queue.length -= 1
            if self.defers:
                note_retirement(queue, self.events.now_ps)
            self.retire(queue, entry)
            queue.last_retired = entry.identity
            entry.signals_due = entry.row.signals
            for each in range(entry.row.signals):
                due_ps = self.events.now_ps + processor.signal_ps[entry.row.signal_remote[each]]
                self.order += 1
                argument = cython.cast(cython.Py_ssize_t, entry) | (FIRST_SIGNAL + each)
                self.events.schedule_soon(due_ps, self.order, self, argument)
            if not entry.signals_due:
                self.recycle(entry)
            entry = queue.oldest
        if processor.stalled_on == queue.index and not (processor.halted and queue.length):
            if processor.time_ps <= self.events.now_ps:
                processor.resumed_by = queue.last_retired
            self.issue(processor)

    def signal(self, entry: QueueEntry, which: int) -> None:
        """Another chip's semaphores are numbered from (its rank + 1) times our count."""
        semaphore, count = entry.signal_semaphore[which], self.semaphore_count
        amount, signaller = entry.signal_increment[which], entry.identity
        entry.signals_due -= 1
        if not entry.signals_due:
            self.recycle(entry)
        if 0 <= semaphore < count:
            self.increment(self.semaphores + semaphore, amount, signaller)
        elif semaphore > 0:
            self.export_signal(semaphore // count - 1, semaphore % count, amount)
        else:
            raise IndexError(f"there is no semaphore {semaphore}")

    def increment(self, semaphore: SemaphoreState, amount: int, signaller: int) -> None:
        """Retries the semaphore's waiters in the order in which they came."""
        semaphore.count += amount
        if semaphore.count >= semaphore.least_threshold:
            waiter = semaphore.first_waiter
            semaphore.first_waiter = cython.cast(QueueState, 0)
            semaphore.least_threshold = _NO_THRESHOLD
            while waiter:
                queue, waiter = waiter, waiter.next_waiter
                queue.parked = False
                if queue.unstarted:
                    queue.unstarted.released_by = signaller
                self.advance(queue)

    def take(self, row: CodeRow) -> QueueEntry:
        if not self.spare:
            self.add_entries()
        entry = self.spare
        self.spare = entry.later
        prefetch(self.spare, cython.sizeof(EntryFields))
        self.outstanding += 1
        entry.row = row
        return entry

    def recycle(self, entry: QueueEntry) -> None:
        entry.later = self.spare
        self.spare = entry
        self.outstanding -= 1

    def export_signal(self, peer: int, semaphore: int, amount: int) -> None:
        """A signal leaves for another chip."""

    def copy_next(self, queue: QueueState, entry: QueueEntry) -> None:
        """Put a copy of the queue's `uncopied` after an entry that starts."""

    def refuse(self, processor: Processor) -> None:
        """Raise an error: the processor's next instruction breaks a requirement."""

    def renew_credit(self, place: int) -> None:
        """Its processor has just begun a loop or ended a load. Give it more credit, or raise."""

    def report_turn(self, processor: Processor) -> None:
        """A watched loop has begun a turn."""

    def prepare(self, entry: QueueEntry, processor: Processor) -> None:
        """An entry is being issued."""

    def launch(self, queue: QueueState, entry: QueueEntry) -> None:
        """An entry starts: schedule its FINISH, and mark the queue busy if it holds the engine."""

    def burst(self, queue: QueueState, entry: QueueEntry) -> None:
        """A move's next piece is due."""

    def retire(self, queue: QueueState, entry: QueueEntry) -> None:
        """An entry and all before it in its queue are done."""


def append(queue: QueueState, entry: QueueEntry) -> None:
    entry.later = cython.cast(QueueEntry, 0)
    entry.queue = queue
    if queue.newest:
        queue.newest.later = entry
    else:
        queue.oldest = entry
    queue.newest = entry
    queue.length += 1
