"""How soon a chip could start its next send and its next receive.

A copy of the chip's queues runs on with no contention and with every awaited packet on time.
Dataflow is monotonic (nothing starts earlier because something else ran late), so the real chip
cannot beat the copy. The exception, two queues that race for one count, is removed by letting
both have it.
"""

from maiaray.chip import rows, sequencer
from maiaray.chip.control import ControlProcessor, EngineQueue
from maiaray.chip.rows import Slot
from maiaray.chip.sequencer import Sequencer
from maiaray.errors import ProgramError
from maiaray.sim.clock import duration_ps
from maiaray.sim.events import NEVER_PS, EventQueue

_MOVE, _SEND, _RECEIVE = rows.MOVE, rows.SEND, rows.RECEIVE
_FINISH, _FIRST_SIGNAL = sequencer.FINISH, sequencer.FIRST_SIGNAL

_MOST_EVENTS = 50_000
"""Beyond this much work, a round of synchronisation is cheaper than looking further."""


class Lookahead(Sequencer):
    def __init__(self, real: Sequencer) -> None:
        Sequencer.__init__(self, real.chip, EventQueue(), real.interconnect)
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
            for queue in self.queues:
                self.advance(queue)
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
        for semaphore in range(len(self.counts)):
            self.counts[semaphore] = real.counts[semaphore]
        for index in range(len(self.processors)):
            self.processors[index].copy_from(real.processors[index])
        for original in real.slots:
            if self.signals_due == real.signals_due:
                break
            if original.signal_due_ps[0] >= 0 or original.signal_due_ps[1] >= 0:
                slot = self._copy(original)
                for each in range(2):
                    slot.signal_due_ps[each] = original.signal_due_ps[each]
                    if slot.signal_due_ps[each] >= 0:
                        self.signals_due += 1
                        self.at(slot.signal_due_ps[each], slot.index, _FIRST_SIGNAL + each)
        for queue in self.queues:
            self._copy_queue(queue, real.queues[queue.index], from_ps)

    def _copy_queue(self, queue: EngineQueue, real: EngineQueue, from_ps: int) -> None:
        """As far as the first slot that has not started. A prediction reaches few of the others."""
        queue.free_ps = real.free_ps
        original = real.oldest
        while original is not None:
            slot = self._copy(original)
            queue.append(slot)
            if original is real.unstarted:
                queue.unstarted, queue.uncopied, queue.length = slot, original.later, real.length
                return
            if not slot.done:
                due_ps = slot.due_ps
                if slot.row.action == _MOVE:
                    if original.unmoved_bytes:
                        self._move(queue, slot, due_ps, original.unmoved_bytes)
                        due_ps = -1
                elif not _SEND <= slot.row.action <= _RECEIVE:
                    queue.busy = True
                if due_ps >= 0:
                    self.at(max(due_ps, from_ps), slot.index, _FINISH)
            original = original.later

    def copy_next(self, queue: EngineQueue, slot: Slot) -> None:
        original = queue.uncopied
        assert original is not None
        following = self._copy(original)
        following.later, queue.uncopied = slot.later, original.later
        slot.later = following
        if queue.newest is slot:
            queue.newest = following

    def _copy(self, original: Slot) -> Slot:
        slot = self.take(original.row)
        slot.copy_timing(original)
        return slot

    def _move(self, queue: EngineQueue, slot: Slot, from_ps: int, size_bytes: int) -> None:
        route = slot.route
        assert route is not None
        through_ps = from_ps + duration_ps(size_bytes, route.slowest_bytes_per_s)
        queue.free_ps = through_ps
        self.at(through_ps + route.latency_ps, slot.index, _FINISH)

    def _give_up(self) -> None:
        self.events.stop_before(self.events.now_ps)

    def export_signal(self, peer: int, semaphore: int, amount: int) -> None:
        self.send_ps = min(self.send_ps, self.events.now_ps)

    def refuse(self, processor: ControlProcessor) -> None:
        raise ProgramError

    def launch(self, queue: EngineQueue, slot: Slot) -> None:
        action = slot.row.action
        now_ps = self.events.now_ps
        if action == _MOVE:
            self._move(queue, slot, now_ps, slot.work)
        elif _SEND <= action <= _RECEIVE:
            if action == _SEND:
                self.send_ps = min(self.send_ps, now_ps)
            else:
                self.receive_ps = min(self.receive_ps, now_ps)
            if max(self.send_ps, self.receive_ps) <= now_ps:
                self._give_up()
            self.at(now_ps, slot.index, _FINISH)
        else:
            queue.busy = True
            self.at(now_ps + duration_ps(slot.work, queue.processor.clock_hz), slot.index, _FINISH)

    def retire(self, queue: EngineQueue, slot: Slot) -> None:
        if slot.row.halts and slot.active:
            # What follows depends on a value in a control buffer.
            raise ProgramError
