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

    from maiaray.emulator.chip.rows import MOVE, RECEIVE, SEND
    from maiaray.emulator.chip.sequencer import append
    from maiaray.emulator.chip.state import (
        FINISH,
        FIRST_SIGNAL,
        SECOND_SIGNAL,
        EngineQueue,
        Processor,
        QueueEntry,
    )
    from maiaray.emulator.sim.pointers import Address

_MOST_EVENTS = 50_000
"""Beyond this much work, a round of synchronisation is cheaper than looking further."""
_MOST_TURNS = 1 << 24
"""Turns that issue nothing make no events, and only the real chip is audited."""


class Lookahead(Sequencer):
    def __init__(self, real: Sequencer) -> None:
        Sequencer.__init__(self, real.chip, EventQueue(real.events.arena), real.roads)
        self.real = real
        self.takes_contested = False
        self.send_ps = 0
        self.receive_ps = 0

    def predict(self, from_ps: int) -> None:
        """Set `send_ps` and `receive_ps`, given that nothing happens before `from_ps`."""
        if self.listing is not self.real.listing:
            self.install(self.real.listing)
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
        size_bytes = 8 * self.word_count
        memcpy(cython.cast(Address, self.words), cython.cast(Address, real.words), size_bytes)
        for at in range(self.processor_count):
            processor, original = self.processors + at, real.processors + at
            processor.step, processor.time_ps = original.step, original.time_ps
            processor.stalled_on, processor.halted = original.stalled_on, original.halted
            processor.words[processor.word_count - 1] = _MOST_TURNS
        for at in range(real.events.count()):
            event = real.events.event(at)
            kind = event.argument & 7
            if (
                event.handler == cython.cast(Address, real)
                and FIRST_SIGNAL <= kind <= SECOND_SIGNAL
            ):
                slot = self._copy(cython.cast(QueueEntry, event.argument - kind))
                slot.signals_due = 1
                self.at(event.time_ps, slot, kind)
        for at in range(self.queue_count):
            self._copy_queue(self.queues + at, real.queues + at, from_ps)

    def _copy_queue(self, queue: EngineQueue, real: EngineQueue, from_ps: int) -> None:
        """As far as the first slot that has not started. A prediction reaches few of the others."""
        queue.free_ps = real.free_ps
        original = real.oldest
        while original:
            slot = self._copy(original)
            append(queue, slot)
            if original == real.unstarted:
                queue.unstarted, queue.uncopied, queue.length = slot, original.later, real.length
                return
            if not slot.done:
                due_ps = slot.due_ps
                if slot.row.action == MOVE:
                    if original.unmoved_bytes:
                        self._move(queue, slot, due_ps, original.unmoved_bytes)
                        due_ps = -1
                elif not SEND <= slot.row.action <= RECEIVE:
                    queue.busy = True
                if due_ps >= 0:
                    self.at(max(due_ps, from_ps), slot, FINISH)
            original = original.later

    def copy_next(self, queue: EngineQueue, slot: QueueEntry) -> None:
        following = self._copy(queue.uncopied)
        queue.uncopied = following.later
        following.later, following.queue = slot.later, queue
        slot.later = following
        if queue.newest == slot:
            queue.newest = following

    def _copy(self, original: QueueEntry) -> QueueEntry:
        slot = self.take(original.row)
        slot[0] = original[0]
        return slot

    def _move(self, queue: EngineQueue, slot: QueueEntry, from_ps: int, size_bytes: int) -> None:
        route = slot.route
        through_ps = from_ps + duration_ps(size_bytes, route.slowest_bytes_per_s)
        queue.free_ps = through_ps
        self.at(through_ps + route.latency_ps, slot, FINISH)

    def _give_up(self) -> None:
        self.events.stop_before(self.events.now_ps)

    def export_signal(self, peer: int, semaphore: int, amount: int) -> None:
        self.send_ps = min(self.send_ps, self.events.now_ps)

    def refuse(self, processor: Processor) -> None:
        raise ProgramError

    def renew_credit(self, place: int) -> None:
        raise ProgramError

    def launch(self, queue: EngineQueue, slot: QueueEntry) -> None:
        action = slot.row.action
        now_ps = self.events.now_ps
        if action == MOVE:
            self._move(queue, slot, now_ps, slot.work)
        elif SEND <= action <= RECEIVE:
            if action == SEND:
                self.send_ps = min(self.send_ps, now_ps)
            else:
                self.receive_ps = min(self.receive_ps, now_ps)
            if max(self.send_ps, self.receive_ps) <= now_ps:
                self._give_up()
            self.at(now_ps, slot, FINISH)
        else:
            queue.busy = True
            self.at(now_ps + duration_ps(slot.work, queue.processor.clock_hz), slot, FINISH)

    def retire(self, queue: EngineQueue, slot: QueueEntry) -> None:
        if slot.row.halts and slot.active:
            # What follows depends on a value in a control buffer.
            raise ProgramError
