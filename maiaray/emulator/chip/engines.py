"""The chip: each instruction takes its modelled time and, with values, does its work."""

from collections.abc import Callable, Mapping

import cython

from maiaray.emulator.chip.bound_operands import BoundOperands
from maiaray.emulator.chip.counters import Counters
from maiaray.emulator.chip.datapath import Datapath
from maiaray.emulator.chip.executable import Executable, Position
from maiaray.emulator.chip.route_table import RouteTable
from maiaray.emulator.chip.sequencer import Sequencer
from maiaray.emulator.chip.slowdown import Slowdown
from maiaray.emulator.isa.levels import CLUSTER_REGISTER, RANK_REGISTER, TILE_REGISTER
from maiaray.emulator.sim.clock import duration_ps
from maiaray.emulator.sim.events import NEVER_PS, EventQueue
from maiaray.emulator.trace.digest import chip_weight
from maiaray.emulator.trace.records import Recorder

if not cython.compiled:
    from ctypes import memset

    from maiaray.emulator.chip.microcode_structs import COMPUTE, LOAD, MOVE, RECEIVE, SEND, value_of
    from maiaray.emulator.chip.recording import record_indexed, record_instruction, record_operands
    from maiaray.emulator.chip.state_structs import (
        BURST,
        FINISH,
        EntryFields,
        LoopWatch,
        Processor,
        QueueEntry,
        QueueState,
        prefetch_entry,
    )
    from maiaray.emulator.sim.bandwidth import book_route, contend, yield_until_ps
    from maiaray.emulator.sim.pointers import Address, prefetch

_RANK_REGISTER, _CLUSTER_REGISTER, _TILE_REGISTER = RANK_REGISTER, CLUSTER_REGISTER, TILE_REGISTER


class NetworkPort:
    """Where sends and receives leave the chip. It answers through `Chip.complete`."""

    def post(self, entry: QueueEntry, channel: int, sending: bool) -> None:
        raise TypeError("this chip has no network")

    def signal(self, peer: int, semaphore: int, amount: int) -> None:
        raise TypeError("this chip has no network")


class Chip(Sequencer):
    def __init__(
        self,
        chip: int,
        events: EventQueue,
        route_table: RouteTable,
        recorder: Recorder,
        datapath: Datapath,
        slowdown: Slowdown | None = None,
    ) -> None:
        Sequencer.__init__(self, chip, events, route_table)
        system = route_table.interconnect.system
        self.recorder = recorder
        self.counters = Counters(events, 1 + system.chip.clusters + system.chip.tiles)
        self.datapath = datapath
        self.has_values = datapath.values
        self.port = NetworkPort()
        self.burst_bytes = system.noc.burst_bytes
        self.retired = 0
        self.weight = chip_weight(chip)
        """In the digest."""
        self.slowdown = slowdown
        self.stopped = False
        """A fault has stopped it permanently, with work left."""
        self.signalled = False
        """Another chip has changed a semaphore, which no prediction could know."""
        self.on_turn: Callable[[int, int, int, int], None] | None = None
        """Takes a watched loop's index register, index, count and weight."""
        self._runnings: dict[int, BoundOperands] = {}
        self._indexed: dict[int, list[int]] = {}
        """Both are keyed by instruction id."""

    def begin(
        self, executable: Executable, rank: int, arguments: Mapping[str, int], at_ps: int
    ) -> None:
        """Start the control processors on a program."""
        if self.executable is not executable:
            if executable.names_stacks:
                self.route_table.separate_stacks()
            self.install(executable)
        self.clear()
        counts = executable.initial_counts
        for at in range(self.semaphore_count):
            self.semaphores[at].count = counts[at]
        self.counters.begin(executable.operations)
        self.end_ps = at_ps
        self.prioritised = executable.prioritised
        given = [(each.register, arguments[each.name]) for each in executable.program.parameters]
        for at in range(self.processor_count):
            processor, place = self.processors + at, executable.places[at]
            code = executable.codes[processor.level]
            processor.step, processor.time_ps = code.steps, at_ps
            processor.decoded, processor.issued, processor.resumed_by = 0, 0, -1
            processor.watches = cython.cast(LoopWatch, 0)
            words = processor.words
            memset(cython.cast(Address, words), 0, 8 * processor.word_count)
            words[processor.word_count - 1] = executable.credits[processor.level]
            words[_RANK_REGISTER] = rank
            words[_CLUSTER_REGISTER], words[_TILE_REGISTER] = place.cluster, place.tile
            for register, value in given:
                words[register] = value
            self.issue(processor)

    def end(self) -> None:
        """The launch is over."""
        for at in range(self.processor_count):
            self.counters.note_issues(self.processors + at)

    def warm(self) -> None:
        """Prefetch the entries that a small program's queues will need next."""
        for at in range(min(self.queue_count, 16)):
            prefetch(self.queues[at].unstarted, cython.sizeof(EntryFields))
            prefetch(self.queues[at].oldest, cython.sizeof(EntryFields))
            prefetch(self.queues[at].newest, 1)
            if self.defers:
                prefetch(cython.address(self.queues[at].upcoming[self.queues[at].appended]), 1)
            elif self.queues[at].unstarted:
                prefetch_entry(self.queues + at, 1)
        prefetch(self.spare, cython.sizeof(EntryFields))

    def running(self, entry: QueueEntry) -> BoundOperands:
        """The operands of an entry that has values and has started."""
        return self._runnings[entry.identity]

    def carry(self, entry: QueueEntry, size_bytes: int) -> int:
        """Book memory for some of a message, and return when that is through."""
        return book_route(entry.route, self.events.now_ps, size_bytes, 0)

    def contend(self, entry: QueueEntry, change: int) -> None:
        """A message begins or ceases to come before moves of lower priority."""
        contend(entry.route, entry.row.priority, change)

    def complete(self, entry: QueueEntry, at_ps: int) -> None:
        entry.due_ps = at_ps
        self.at(at_ps, entry, FINISH)

    def take_signal(self, semaphore: int, amount: int) -> None:
        """Apply a signal from another chip."""
        if not 0 <= semaphore < self.semaphore_count:
            raise IndexError(f"there is no semaphore {semaphore}")
        self.signalled = True
        self.increment(self.semaphores + semaphore, amount, -1)

    def export_signal(self, peer: int, semaphore: int, amount: int) -> None:
        self.port.signal(peer, semaphore, amount)

    def refuse(self, processor: Processor) -> None:
        registers = [processor.words[at] for at in range(self.executable.program.registers)]
        raise self.executable.refusal(self.chip, *self.locate(processor), registers)

    def renew_credit(self, place: int) -> None:
        number = self.executable.processor_at(place)
        processor: Processor = self.processors + cython.cast(cython.Py_ssize_t, number)
        processor.step -= 1
        _, instruction = self.locate(processor)
        processor.step += 1
        registers = [processor.words[at] for at in range(self.executable.program.registers)]
        position = Position(self.chip, number, instruction, registers, processor.decoded)
        processor.words[processor.word_count - 1] = self.executable.audit(position)

    def report_turn(self, processor: Processor) -> None:
        loop, processor.turned = processor.turned, 0
        assert self.on_turn is not None
        words = processor.words
        self.on_turn(loop, words[loop], words[loop + 1], processor.watches[loop].weight)

    def prepare(self, entry: QueueEntry, processor: Processor) -> None:
        row, words = entry.row, processor.words
        entry.operation = value_of(words, row.operation)
        entry.peer = value_of(words, row.peer)
        entry.resumed_by, entry.outer_ps = processor.resumed_by, 0
        entry.bound = entry.indexed = False
        if entry.active:
            entry.path = value_of(words, row.path)
            entry.unmoved_local_bytes = value_of(words, row.local_bytes)
            if row.action == COMPUTE:
                self.counters.note_compute(entry, processor)
            if (self.has_values or row.control_only) and row.action != LOAD:
                self._bind(entry, processor)
            if self.recorder.keeps_instructions:
                table = record_operands(self.recorder.operands, self.chip, entry, processor)
                if table is not None:
                    entry.indexed, self._indexed[entry.identity] = True, table

    def launch(self, queue: QueueState, entry: QueueEntry) -> None:
        action = entry.row.action
        # Its control processor has halted, so the registers are as they were at its issue.
        if action == LOAD and not self.datapath.load(entry, queue.processor):
            self._bind(entry, queue.processor)
        if entry.bound:
            self._runnings[entry.identity] = self.datapath.start(entry)
        if entry.indexed:
            table, running = self._indexed.pop(entry.identity), self._runnings.get(entry.identity)
            record_indexed(self.recorder.operands, self.chip, entry.identity, table, running)
        if action == MOVE:
            queue.busy = True
            entry.unmoved_bytes = entry.work
            if entry.row.priority:
                contend(entry.route, entry.row.priority, 1)
            Chip.burst(self, queue, entry)
        elif SEND <= action <= RECEIVE:
            self.port.post(entry, queue.lane, action == SEND)
        else:
            queue.busy = True
            entry.due_ps = entry.start_ps + duration_ps(entry.work, queue.processor.clock_hz)
            if self.slowdown is None or self._slow(entry):
                self.at(entry.due_ps, entry, FINISH)

    def burst(self, queue: QueueState, entry: QueueEntry) -> None:
        until_ps = yield_until_ps(entry.route, entry.row.priority) if self.prioritised else 0
        if until_ps > self.events.now_ps:
            entry.due_ps = until_ps
            self.at(until_ps, entry, BURST)
        else:
            self._move_burst(queue, entry)

    def retire(self, queue: QueueState, entry: QueueEntry) -> None:
        self.end_ps = self.events.now_ps
        self.retired += 1
        row = entry.row
        if entry.bound:
            loaded = self.datapath.finish(self._runnings.pop(entry.identity), self.end_ps)
            if row.action == LOAD:
                queue.processor.words[row.loaded_register] = loaded
        self.recorder.digest.add(
            self.weight, queue.processor.place, row.index, entry.work, entry.start_ps, self.end_ps
        )
        if entry.active:
            self.counters.note_end(entry, self.end_ps)
        if self.recorder.keeps_instructions:
            record_instruction(
                self.recorder.instructions, self.chip, entry, self.end_ps, queue.last_retired
            )

    def _bind(self, entry: QueueEntry, processor: Processor) -> None:
        entry.bound = True
        self.datapath.hold(entry, processor)

    def _move_burst(self, queue: QueueState, entry: QueueEntry) -> None:
        route, now_ps = entry.route, self.events.now_ps
        size_bytes = min(entry.unmoved_bytes, self.burst_bytes)
        local_bytes = entry.unmoved_local_bytes
        if local_bytes == entry.unmoved_bytes:
            local_bytes = size_bytes
        elif size_bytes < entry.unmoved_bytes:
            local_bytes = local_bytes * size_bytes // entry.unmoved_bytes
        entry.unmoved_bytes -= size_bytes
        entry.unmoved_local_bytes -= local_bytes
        entry.due_ps = book_route(route, now_ps, size_bytes, local_bytes)
        if self.slowdown is None or self._slow(entry):
            entry.outer_ps += (entry.due_ps - now_ps) * route.held_outside
            if entry.unmoved_bytes:
                self.at(entry.due_ps, entry, BURST)
            else:
                if entry.row.priority:
                    contend(route, entry.row.priority, -1)
                # The engine is free for its next move while this one's last bytes are on their way.
                queue.busy = False
                queue.free_ps = entry.due_ps
                Chip.complete(self, entry, entry.due_ps + route.latency_ps)

    def _slow(self, entry: QueueEntry) -> bool:
        """Delay an entry's `due_ps` by the chip's slowdown. False if it will never end."""
        assert self.slowdown is not None
        due_ps = self.slowdown.end_ps(self.events.now_ps, entry.due_ps - self.events.now_ps)
        if due_ps == NEVER_PS:
            self.stopped = True
            return False
        entry.due_ps = due_ps
        return True
