"""How soon a chip could start its next send and its next receive.

A copy of the chip's queues runs on with no contention and with every awaited packet on time.
Dataflow is monotonic (nothing starts earlier because something else ran late), so the real chip
cannot beat the copy. The exception, two queues that race for one count, is removed by letting
both have it.
"""

import cython

from maiaray.emulator.chip.sequencer import Sequencer
from maiaray.emulator.sim.clock import duration_ps
from maiaray.emulator.sim.events import NEVER_PS, EventQueue
from maiaray.errors import ProgramError

if not cython.compiled:
    from ctypes import memmove as memcpy

    from maiaray.emulator.chip.microcode_structs import MOVE, RECEIVE, SEND
    from maiaray.emulator.chip.sequencer import append
    from maiaray.emulator.chip.state_structs import (
        FINISH,
        FIRST_SIGNAL,
        SECOND_SIGNAL,
        Processor,
        QueueEntry,
        QueueState,
    )
    from maiaray.emulator.sim.pointers import Address

_MOST_EVENTS = 50_000
"""Beyond this much work, a round of synchronisation is cheaper than looking further."""
_MOST_ITERATIONS = 1 << 24
"""Bounds loops that issue nothing: they make no events, and only the real chip is audited."""


class Lookahead(Sequencer):
    def __init__(self, real: Sequencer) -> None:
        Sequencer.__init__(self, real.chip, EventQueue(real.events.arena), real.route_table)
        self.real = real
        self.takes_contested = False
        self.send_ps = 0
        self.receive_ps = 0

    def predict(self, from_ps: int) -> None:
        """Set `send_ps` and `receive_ps`, given that nothing happens before `from_ps`."""
        if self.executable is not self.real.executable:
            self.install(self.real.executable)
        self.real.catch_up()
        self.send_ps = self.receive_ps = NEVER_PS
        self.events.restart(from_ps)
        try:
            self._copy_state(from_ps)
            for at in range(self.queue_count):
                self.advance(self.queues + at)
            self.events.run(_MOST_EVENTS)
        except ProgramError:
            # The real chip reports it when it gets there.
            self._give_up()
        unseen_ps = min(self.events.next_ps(), self.events.horizon_ps)
        self.send_ps = min(self.send_ps, unseen_ps)
        self.receive_ps = min(self.receive_ps, unseen_ps)

    def _copy_state(self, from_ps: int) -> None:
        self.clear()
        real = self.real
        for at in range(self.semaphore_count):
            self.semaphores[at].count = real.semaphores[at].count
        for at in range(self.processor_count):
            processor, original = self.processors + at, real.processors + at
            processor.step, processor.time_ps = original.step, original.time_ps
            processor.stalled_on, processor.halted = original.stalled_on, original.halted
            words = cython.cast(Address, processor.words)
            memcpy(words, cython.cast(Address, original.words), 8 * processor.word_count)
            processor.words[processor.word_count - 1] = _MOST_ITERATIONS
        for at in range(real.events.count()):
            event = real.events.event(at)
            kind = event.argument & 7
            if (
                event.handler == cython.cast(Address, real)
                and FIRST_SIGNAL <= kind <= SECOND_SIGNAL
            ):
                entry = self._copy(cython.cast(QueueEntry, event.argument - kind))
                entry.signals_due = 1
                self.at(event.time_ps, entry, kind)
        for at in range(self.queue_count):
            self._copy_queue(self.queues + at, real.queues + at, from_ps)

    def _copy_queue(self, queue: QueueState, real: QueueState, from_ps: int) -> None:
        """Copy up to the first unstarted entry. The rest are copied on demand, as few are used."""
        queue.free_ps = real.free_ps
        original = real.oldest
        while original:
            entry = self._copy(original)
            append(queue, entry)
            if original == real.unstarted:
                queue.unstarted, queue.uncopied, queue.length = entry, original.later, real.length
                return
            if not entry.done:
                due_ps = entry.due_ps
                if entry.row.action == MOVE:
                    if original.unmoved_bytes:
                        self._move(queue, entry, due_ps, original.unmoved_bytes)
                        due_ps = -1
                elif not SEND <= entry.row.action <= RECEIVE:
                    queue.busy = True
                if due_ps >= 0:
                    self.at(max(due_ps, from_ps), entry, FINISH)
            original = original.later

    def copy_next(self, queue: QueueState, entry: QueueEntry) -> None:
        following = self._copy(queue.uncopied)
        queue.uncopied = following.later
        following.later, following.queue = entry.later, queue
        entry.later = following
        if queue.newest == entry:
            queue.newest = following

    def _copy(self, original: QueueEntry) -> QueueEntry:
        entry = self.take(original.row)
        entry[0] = original[0]
        return entry

    def _move(self, queue: QueueState, entry: QueueEntry, from_ps: int, size_bytes: int) -> None:
        route = entry.route
        through_ps = from_ps + duration_ps(size_bytes, route.slowest_bytes_per_s)
        queue.free_ps = through_ps
        self.at(through_ps + route.latency_ps, entry, FINISH)

    def _give_up(self) -> None:
        self.events.stop_before(self.events.now_ps)

    def export_signal(self, peer: int, semaphore: int, amount: int) -> None:
        self.send_ps = min(self.send_ps, self.events.now_ps)

    def refuse(self, processor: Processor) -> None:
        raise ProgramError

    def renew_credit(self, place: int) -> None:
        raise ProgramError

    def launch(self, queue: QueueState, entry: QueueEntry) -> None:
        action = entry.row.action
        now_ps = self.events.now_ps
        if action == MOVE:
            self._move(queue, entry, now_ps, entry.work)
        elif SEND <= action <= RECEIVE:
            if action == SEND:
                self.send_ps = min(self.send_ps, now_ps)
            else:
                self.receive_ps = min(self.receive_ps, now_ps)
            if max(self.send_ps, self.receive_ps) <= now_ps:
                self._give_up()
            self.at(now_ps, entry, FINISH)
        else:
            queue.busy = True
            self.at(now_ps + duration_ps(entry.work, queue.processor.clock_hz), entry, FINISH)

    def retire(self, queue: QueueState, entry: QueueEntry) -> None:
        if entry.row.halts and entry.active:
            # What follows depends on a value in a control buffer.
            raise ProgramError
