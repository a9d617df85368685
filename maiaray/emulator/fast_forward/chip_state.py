"""Visits a chip: control processors, semaphores, queues, bookings and counters.

Three things may differ after a period, beside times and totals. Each processor that moves is
further on in one loop. A ring's slots have changed places. And a semaphore has grown, along with
every threshold that is compared with it.
"""

from array import array
from typing import NamedTuple

import cython

from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.chip.meters import Meter
from maiaray.emulator.chip.packed_microcode import PackedMicrocode
from maiaray.emulator.fast_forward.outline import Outline, Ring
from maiaray.emulator.fast_forward.walk import StateDiffersError, StateWalk
from maiaray.emulator.isa.program import PLACE_BITS
from maiaray.emulator.sim.arena import Arena
from maiaray.emulator.sim.events import NEVER_PS

if not cython.compiled:
    import maiaray.emulator.chip.microcode_structs as ops
    from maiaray.emulator.chip.control_processor import reach_row
    from maiaray.emulator.chip.microcode_structs import MicroStep, MicroStepFields
    from maiaray.emulator.chip.state_structs import (
        BURST,
        FINISH,
        FIRST_SIGNAL,
        WAKE,
        Processor,
        QueueEntry,
        QueueState,
    )
    from maiaray.emulator.sim.event_struct import Event
    from maiaray.emulator.sim.resource_structs import Resource

_PLACES, _METERS, _NO_THRESHOLD = 1 << PLACE_BITS, len(Meter), NEVER_PS


class Progress(NamedTuple):
    """A control processor's, in one period."""

    chip: int
    level: int
    loop: int
    turns: int
    registers: bytes
    """At the period's end."""


class ChipWalk:
    def __init__(self, walk: StateWalk) -> None:
        self.walk = walk
        self.progress: list[Progress] = []
        self.operation_steps: dict[tuple[int, int], int] = {}
        """By chip and label: how far its operations' numbers go up in a period."""
        self.identity_steps: dict[int, int] = {}
        """By chip: the same for the ids of its device's instructions."""
        self.semaphore_steps: dict[int, array[int]] = {}
        """By chip: how much each has grown."""
        self._arena = Arena(0)
        self._term: MicroStep = cython.cast(
            MicroStep, self._arena.take(2 * cython.sizeof(MicroStepFields))
        )
        self._term[1].code = ops.STOP

    def glance(self, chip: Chip) -> None:
        """The few fields that tell most states apart."""
        for at in range(chip.processor_count):
            self.walk.same(cython.cast(cython.Py_ssize_t, chip.processors[at].step))

    def visit(self, chip: Chip, outline: Outline) -> None:
        walk, count = self.walk, chip.semaphore_count + 1
        self._chip, self._labels = chip, outline.labels
        self._next, self._last = array("q", range(count)), array("q", range(count))
        """The semaphore that has each one's role a period later, and after all the periods."""
        self._is_settled, self._counts = array("q", bytes(8 * count)), array("q", bytes(8 * count))
        self._growth, self._totals = array("q", bytes(8 * count)), array("q", bytes(8 * count))
        self._issues = array("q", bytes(8 * chip.counters._places))
        """By place: the instructions that its processor issues in a period; -1 if it is still."""
        for at in range(chip.processor_count):
            processor = chip.processors + at
            self._issues[processor.place] = self._visit_processor(processor, outline)
        self._visit_semaphores()
        for at in range(chip.processor_count):
            processor = chip.processors + at
            self._visit_tickets(processor, outline, self._issues[processor.place] >= 0)
            if walk.periods and self._issues[processor.place] >= 0:
                self._renew_terms(processor)
        for at in range(chip.queue_count):
            self._visit_queue(chip.queues + at)
        self._visit_totals()

    def visit_event(self, event: Event, order_step: int) -> None:
        """One of the last chip's."""
        walk, kind = self.walk, event.argument & 7
        moves = walk.change(event.order) != 0
        event.order = walk.shifted(event.order, order_step * moves)
        if not moves:
            walk.still_ps = min(walk.still_ps, event.time_ps)
        event.time_ps = walk.time(event.time_ps, moves)
        walk.same(kind)
        entry: QueueEntry = cython.cast(QueueEntry, event.argument - kind)
        if kind == WAKE:
            walk.same(event.argument)
        elif kind in (FINISH, BURST):
            self.visit_reference(entry)
        else:
            which = kind - FIRST_SIGNAL
            walk.same(entry.signal_increment[which])
            entry.signal_semaphore[which] = self._renamed(entry.signal_semaphore[which], moves)

    def visit_reference(self, entry: QueueEntry) -> None:
        """To an entry that is in its queue."""
        before, place = entry.queue.oldest, 0
        while before != entry:
            before, place = before.later, place + 1
        self.walk.same(entry.queue.index)
        self.walk.same(place)

    def _visit_processor(self, processor: Processor, outline: Outline) -> int:
        walk, words = self.walk, processor.words
        decoded, issued = walk.change(processor.decoded), walk.change(processor.issued)
        processor.decoded += walk.periods * decoded
        processor.issued += walk.periods * issued
        walk.same(2 * processor.stalled_on + processor.halted)
        processor.time_ps = walk.free(processor.time_ps)
        if processor.step.code == ops.STOP and not processor.halted:
            return -1
        code: PackedMicrocode = self._chip.executable.codes[processor.level]
        # One that has halted is past its load, but not past the end of any loop.
        number = code.instruction(processor.step - processor.halted)
        loops, loads, slots = outline.live(processor.level, number)
        moving = turns = 0
        for loop in loops:
            change = walk.change(words[loop])
            walk.same(words[loop + 1])
            if change:
                walk.require(not moving and change > 0)
                moving, turns = loop, change
        walk.require((moving != 0) == (decoded != 0))
        for load in loads:
            walk.same(words[load])
        if moving and walk.compares:
            walk.most_periods = min(
                walk.most_periods, (words[moving + 1] - 1 - words[moving]) // turns
            )
            registers = cython.cast(cython.p_char, words)[: 8 * outline.program.registers]
            self.progress.append(
                Progress(self._chip.chip, processor.level, moving, turns, registers)
            )
        words[moving] += walk.periods * turns
        self._visit_cursors(processor, outline.rings[processor.level], slots, moving != 0)
        if moving and issued and not processor.place and walk.compares:
            self.identity_steps[self._chip.chip] = issued * _PLACES
        return issued if moving else -1

    def _visit_cursors(
        self,
        processor: Processor,
        rings: list[Ring],
        slots: list[tuple[int, int]],
        moves: bool,
    ) -> None:
        walk, words = self.walk, processor.words
        rotations = []
        for depth, cursor, _, firsts in rings:
            rotation = 0
            if cursor >= 0:
                rotation = walk.change(words[cursor]) % depth
                words[cursor] = (words[cursor] + walk.periods % depth * rotation) % depth
            rotations.append(rotation)
            if moves and firsts:
                first = firsts[processor.place]
                walk.require(not self._is_settled[first] or self._next[first] == first + rotation)
                self._is_settled[first] = True
                for slot in range(depth):
                    self._next[first + slot] = first + (slot + rotation) % depth
                    self._last[first + slot] = (
                        first + (slot + walk.periods % depth * rotation) % depth
                    )
        for register, place in slots:
            depth, rotation = rings[place][0], rotations[place]
            walk.require(walk.change(words[register]) % depth == rotation)
            words[register] = (words[register] + walk.periods % depth * rotation) % depth

    def _visit_semaphores(self) -> None:
        walk, chip = self.walk, self._chip
        self._waits = array("q", [-1]) * chip.queue_count
        """For each queue: its place among a semaphore's waiters, and for which of its waits."""
        waiters = []
        for at in range(chip.semaphore_count):
            semaphore = chip.semaphores + at
            self._counts[at] = self._totals[at] = semaphore.count
            self._growth[at] = walk.change(semaphore.count)
            queue, place = semaphore.first_waiter, 0
            while queue:
                self._waits[queue.index] = 2 * place + (queue.unstarted.wait_semaphore[0] != at)
                queue, place = queue.next_waiter, place + 1
            if walk.periods and semaphore.first_waiter:
                last = semaphore.last_waiter.index
                waiters.append((at, semaphore.first_waiter.index, last, semaphore.least_threshold))
                semaphore.first_waiter = cython.cast(QueueState, 0)
                semaphore.least_threshold = _NO_THRESHOLD
        if walk.compares:
            self.semaphore_steps[chip.chip] = self._growth
        if not walk.periods:
            return
        for at in range(chip.semaphore_count):
            # In each period, what it gained goes to the next semaphore of its cycle.
            length, other = 1, self._next[at]
            while other != at:
                length, other = length + 1, self._next[other]
            for period in range(1, min(length, walk.periods) + 1):
                other = self._next[other]
                self._totals[other] += self._growth[at] * ((walk.periods - period) // length + 1)
        for at in range(chip.semaphore_count):
            chip.semaphores[at].count = self._totals[at]
        for at, first, last, least_threshold in waiters:
            semaphore = chip.semaphores + self._last[at]
            semaphore.first_waiter, semaphore.last_waiter = chip.queues + first, chip.queues + last
            semaphore.least_threshold = self._advanced(at, least_threshold)

    def _visit_tickets(self, processor: Processor, outline: Outline, moves: bool) -> None:
        walk, words = self.walk, processor.words
        if processor.step.code == ops.STOP:
            return
        for depth, _, tickets, firsts in outline.rings[processor.level]:
            if tickets < 0:
                continue
            first, advanced = firsts[processor.place], []
            for slot in range(depth):
                ticket, at = words[tickets + slot], first + slot
                earlier, later = ticket - walk.change(ticket), self._next[at]
                lead = words[tickets + later - first] - self._counts[later]
                walk.require(not moves or lead == earlier - self._earlier_count(at))
                if moves and walk.periods:
                    advanced.append((tickets + self._last[at] - first, self._advanced(at, ticket)))
            for register, ticket in advanced:
                words[register] = ticket

    def _visit_queue(self, queue: QueueState) -> None:
        walk, entry = self.walk, queue.oldest
        walk.same(4 * self._waits[queue.index] + 2 * queue.parked + queue.busy)
        queue.free_ps = walk.free(queue.free_ps)
        drained = -walk.change(queue.length)
        step = walk.change(entry.identity if entry else 0)
        issues, end = self._issues[queue.processor.place], walk.open_list()
        if drained:
            walk.require(drained > 0 and issues < 0)
        else:
            walk.require(step == 0 or step == issues * _PLACES)
        if step and not queue.processor.place and walk.compares:
            walk.require(self.identity_steps.setdefault(self._chip.chip, step) == step)
        before = entry
        while entry != queue.unstarted:
            self._visit_entry(entry, True, step)
            before, entry = entry, entry.later
        if drained:
            self._visit_backlog(queue, before, drained, step)
        else:
            while entry:
                self._visit_entry(entry, False, step)
                entry = entry.later
        walk.close_list(end)
        if queue.unstarted and not step:
            # Nothing may come closer to releasing it.
            for each in range(queue.unstarted.row.waits):
                at = queue.unstarted.wait_semaphore[each]
                walk.require(self._growth[at] == 0 and self._next[at] == at)

    def _visit_backlog(
        self, queue: QueueState, last_started: QueueEntry, drained: int, step: int
    ) -> None:
        """Its processor is so far ahead that it has issued the coming periods, and stands still."""
        walk, entry, alike = self.walk, queue.unstarted, 0
        if walk.compares:
            try:
                while entry:
                    self._visit_entry(entry, False, step)
                    entry, alike = entry.later, alike + 1
            except StateDiffersError:
                pass
            walk.require(alike > drained)
            walk.most_periods = min(walk.most_periods, (alike - 1) // drained)
            return
        for _ in range(walk.periods * drained):
            done, entry = entry, entry.later
            self._chip.recycle(done)
        if queue.oldest == queue.unstarted:
            queue.oldest = entry
        else:
            last_started.later = entry
        queue.unstarted = entry
        queue.length -= walk.periods * drained

    def _visit_entry(self, entry: QueueEntry, started: bool, step: int) -> None:
        walk, row, moves = self.walk, entry.row, step != 0
        entry.identity = walk.shifted(entry.identity, step)
        walk.require(not entry.bound)
        walk.same(16 * row.index + 8 * entry.bound + 4 * entry.active + 2 * entry.done + started)
        for each in range(row.waits):
            at, threshold = entry.wait_semaphore[each], entry.wait_threshold[each]
            earlier_at, earlier = at - walk.change(at), threshold - walk.change(threshold)
            walk.same(entry.wait_decrement[each])
            if moves:
                walk.require(self._next[earlier_at] == at)
                walk.require(
                    threshold - self._counts[at] == earlier - self._earlier_count(earlier_at)
                )
            if moves and walk.periods:
                entry.wait_threshold[each] = self._advanced(at, threshold)
                entry.wait_semaphore[each] = self._last[at]
        for each in range(row.signals):
            walk.same(entry.signal_increment[each])
            entry.signal_semaphore[each] = self._renamed(entry.signal_semaphore[each], moves)
        if started:
            entry.start_ps = walk.time(entry.start_ps, moves)
            entry.due_ps += walk.periods * walk.period_ps * moves
        else:
            entry.issued_ps = walk.free(entry.issued_ps)
        if entry.active:
            self._visit_work(entry, started, moves)

    def _visit_work(self, entry: QueueEntry, started: bool, moves: bool) -> None:
        walk, action = self.walk, entry.row.action
        walk.same(entry.work)
        step = walk.change(entry.operation)
        entry.operation += walk.periods * step
        if moves and walk.compares:
            key = self._chip.chip, self._labels[entry.row.index]
            walk.require(self.operation_steps.setdefault(key, step) == step)
        if ops.MOVE <= action <= ops.RECEIVE:
            walk.same(cython.cast(cython.Py_ssize_t, entry.route))
            walk.same(
                entry.unmoved_local_bytes if action == ops.MOVE else 4 * entry.peer + entry.path
            )
        if action == ops.MOVE and started:
            walk.same(entry.unmoved_bytes)

    def _visit_totals(self) -> None:
        walk, chip = self.walk, self._chip
        walk.require(not chip.stopped)
        chip.retired = walk.count(chip.retired)
        chip.end_ps = walk.time(chip.end_ps, walk.change(chip.end_ps) != 0)
        meters = chip.counters._meters
        for at in range(_METERS * chip.counters._places):
            meters[at] = walk.count(meters[at])
        walk.same(len(chip.route_table._resources))
        for address in chip.route_table._resources.values():
            resource: Resource = cython.cast(Resource, address)
            resource.free_ps = walk.free(resource.free_ps)
            resource.carried_bytes = walk.count(resource.carried_bytes)
            for priority in range(8 * chip.prioritised):
                walk.same(resource.contenders[priority])

    def _renamed(self, at: int, moves: bool) -> int:
        earlier = at - self.walk.change(at)
        self.walk.require(not moves or self._next[earlier] == at)
        return self._last[at] if moves else at

    def _earlier_count(self, at: int) -> int:
        return self._counts[at] - self._growth[at]

    def _advanced(self, at: int, threshold: int) -> int:
        """As far from its semaphore's count after all the periods as it is now."""
        return threshold - self._counts[at] + self._totals[self._last[at]]

    def _renew_terms(self, processor: Processor) -> None:
        """Work out again what a processor has derived from its registers on its way here."""
        code: PackedMicrocode = self._chip.executable.codes[processor.level]
        registers, position, step = (
            self._chip.executable.program.registers,
            processor.step,
            code.steps,
        )
        while step != position:
            if step.code >= ops.SUM or (step.code == ops.ASSIGN and step.target > registers):
                self._term[0] = step[0]
                processor.step = self._term
                try:  # noqa: SIM105
                    reach_row(processor)
                except (ArithmeticError, IndexError):
                    pass  # Then it is a term of some other instruction.
            step += 1
        processor.step = position
