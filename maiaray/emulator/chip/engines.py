"""The chip: each instruction takes its modelled time and, with values, does its work."""

from collections.abc import Mapping

import cython

from maiaray.emulator.chip.counters import Tally
from maiaray.emulator.chip.datapath import Datapath
from maiaray.emulator.chip.listing import Listing, Position
from maiaray.emulator.chip.route_table import RouteTable
from maiaray.emulator.chip.running import Running
from maiaray.emulator.chip.sequencer import Sequencer
from maiaray.emulator.chip.slowdown import Pace
from maiaray.emulator.isa.program import CLUSTER_REGISTER, RANK_REGISTER, TILE_REGISTER
from maiaray.emulator.sim.clock import duration_ps
from maiaray.emulator.sim.events import NEVER_PS, EventQueue
from maiaray.emulator.trace.records import Recorder

if not cython.compiled:
    from ctypes import memset

    from maiaray.emulator.chip.recording import record_indexed, record_instruction, record_operands
    from maiaray.emulator.chip.rows import COMPUTE, LOAD, MOVE, RECEIVE, SEND, value_of
    from maiaray.emulator.chip.state import (
        BURST,
        FINISH,
        EngineQueue,
        Processor,
        QueueEntry,
        SlotFields,
        foresee,
    )
    from maiaray.emulator.sim.bandwidth import book_route, contend, yield_until_ps
    from maiaray.emulator.sim.pointers import Address, prefetch

_RANK_REGISTER, _CLUSTER_REGISTER, _TILE_REGISTER = RANK_REGISTER, CLUSTER_REGISTER, TILE_REGISTER


class NetworkPort:
    """Where sends and receives leave the chip. It answers through `Chip.complete`."""

    def post(self, slot: QueueEntry, channel: int, sending: bool) -> None:
        raise TypeError("this chip has no network")

    def signal(self, peer: int, semaphore: int, amount: int) -> None:
        raise TypeError("this chip has no network")


class Chip(Sequencer):
    def __init__(
        self,
        chip: int,
        events: EventQueue,
        roads: RouteTable,
        recorder: Recorder,
        datapath: Datapath,
        pace: Pace | None = None,
    ) -> None:
        Sequencer.__init__(self, chip, events, roads)
        system = roads.interconnect.system
        self.recorder = recorder
        self.tally = Tally(events, 1 + system.chip.clusters + system.chip.tiles)
        self.datapath = datapath
        self.has_values = datapath.values
        self.port = NetworkPort()
        self.burst_bytes = system.noc.burst_bytes
        self.retired = 0
        self.pace = pace
        self.stopped = False
        """It is down for good, with work left."""
        self.signalled = False
        """Another chip has changed a semaphore, which no prediction could know."""
        self._runnings: dict[int, Running] = {}
        self._indexed: dict[int, list[int]] = {}
        """By the identities of instructions."""

    def begin(self, listing: Listing, rank: int, arguments: Mapping[str, int], at_ps: int) -> None:
        """Start the control processors on a program."""
        if self.listing is not listing:
            if listing.names_stacks:
                self.roads.separate_stacks()
            self.install(listing)
        self.clear()
        counts = listing.initial_counts
        for at in range(self.semaphore_count):
            self.semaphores[at].count = counts[at]
        self.tally.begin(listing.operations)
        self.end_ps = at_ps
        self.prioritised = listing.prioritised
        memset(cython.cast(Address, self.words), 0, 8 * self.word_count)
        given = [(each.register, arguments[each.name]) for each in listing.program.parameters]
        for at in range(self.processor_count):
            processor, place = self.processors + at, listing.places[at]
            code = listing.codes[processor.level]
            processor.step, processor.time_ps = code.steps, at_ps
            processor.decoded, processor.issued, processor.resumed_by = 0, 0, -1
            words = processor.words
            words[processor.word_count - 1] = listing.credits[processor.level]
            words[_RANK_REGISTER] = rank
            words[_CLUSTER_REGISTER], words[_TILE_REGISTER] = place.cluster, place.tile
            for register, value in given:
                words[register] = value
            self.issue(processor)

    def end(self) -> None:
        """The launch is over."""
        for at in range(self.processor_count):
            self.tally.note_issues(self.processors + at)

    def warm(self) -> None:
        """Ask the cache for the slots that a small program's queues will need next."""
        for at in range(min(self.queue_count, 16)):
            prefetch(self.queues[at].unstarted, cython.sizeof(SlotFields))
            prefetch(self.queues[at].oldest, cython.sizeof(SlotFields))
            prefetch(self.queues[at].newest, 1)
            if self.queues[at].unstarted:
                foresee(self.queues + at, 1)
        prefetch(self.spare, cython.sizeof(SlotFields))

    def running(self, slot: QueueEntry) -> Running:
        """Of a slot that is bound, and has started."""
        return self._runnings[slot.identity]

    def complete(self, slot: QueueEntry, at_ps: int) -> None:
        slot.due_ps = at_ps
        self.at(at_ps, slot, FINISH)

    def take_signal(self, semaphore: int, amount: int) -> None:
        """From another chip."""
        if not 0 <= semaphore < self.semaphore_count:
            raise IndexError(f"there is no semaphore {semaphore}")
        self.signalled = True
        self.increment(self.semaphores + semaphore, amount, -1)

    def export_signal(self, peer: int, semaphore: int, amount: int) -> None:
        self.port.signal(peer, semaphore, amount)

    def refuse(self, processor: Processor) -> None:
        registers = [processor.words[at] for at in range(self.listing.program.registers)]
        raise self.listing.refusal(self.chip, *self.locate(processor), registers)

    def renew_credit(self, place: int) -> None:
        number = self.listing.processor_at(place)
        processor: Processor = self.processors + cython.cast(cython.Py_ssize_t, number)
        processor.step -= 1
        _, instruction = self.locate(processor)
        processor.step += 1
        registers = [processor.words[at] for at in range(self.listing.program.registers)]
        position = Position(self.chip, number, instruction, registers, processor.decoded)
        processor.words[processor.word_count - 1] = self.listing.audit(position)

    def prepare(self, slot: QueueEntry, processor: Processor) -> None:
        row, words = slot.row, processor.words
        slot.operation = value_of(words, row.operation)
        slot.peer = value_of(words, row.peer)
        slot.resumed_by, slot.outer_ps = processor.resumed_by, 0
        slot.bound = slot.indexed = False
        if slot.active:
            slot.path = value_of(words, row.path)
            slot.unmoved_local_bytes = value_of(words, row.local_bytes)
            if row.action == COMPUTE:
                self.tally.note_compute(slot, processor)
            if (self.has_values or row.control_only) and row.action != LOAD:
                self._bind(slot, processor)
            if self.recorder.keeps_instructions:
                table = record_operands(self.recorder.operands, self.chip, slot, processor)
                if table is not None:
                    slot.indexed, self._indexed[slot.identity] = True, table

    def launch(self, queue: EngineQueue, slot: QueueEntry) -> None:
        action = slot.row.action
        # Its control processor has halted, so the registers are as they were at its issue.
        if action == LOAD and not self.datapath.load(slot, queue.processor):
            self._bind(slot, queue.processor)
        if slot.bound:
            self._runnings[slot.identity] = self.datapath.start(slot)
        if slot.indexed:
            table, running = self._indexed.pop(slot.identity), self._runnings.get(slot.identity)
            record_indexed(self.recorder.operands, self.chip, slot.identity, table, running)
        if action == MOVE:
            queue.busy = True
            slot.unmoved_bytes = slot.work
            if slot.row.priority:
                contend(slot.route, slot.row.priority, 1)
            Chip.burst(self, queue, slot)
        elif SEND <= action <= RECEIVE:
            self.port.post(slot, queue.lane, action == SEND)
        else:
            queue.busy = True
            slot.due_ps = slot.start_ps + duration_ps(slot.work, queue.processor.clock_hz)
            if self.pace is None or self._slow(slot):
                self.at(slot.due_ps, slot, FINISH)

    def burst(self, queue: EngineQueue, slot: QueueEntry) -> None:
        until_ps = yield_until_ps(slot.route, slot.row.priority) if self.prioritised else 0
        if until_ps > self.events.now_ps:
            slot.due_ps = until_ps
            self.at(until_ps, slot, BURST)
        else:
            self._move_burst(queue, slot)

    def retire(self, queue: EngineQueue, slot: QueueEntry) -> None:
        self.end_ps = self.events.now_ps
        self.retired += 1
        row = slot.row
        if slot.bound:
            loaded = self.datapath.finish(self._runnings.pop(slot.identity), self.end_ps)
            if row.action == LOAD:
                queue.processor.words[row.loaded_register] = loaded
        self.recorder.digest.add(
            self.chip, slot.identity, row.index, slot.work, slot.start_ps, self.end_ps
        )
        if slot.active:
            self.tally.note_end(slot, self.end_ps)
        if self.recorder.keeps_instructions:
            record_instruction(
                self.recorder.instructions, self.chip, slot, self.end_ps, queue.last_retired
            )

    def _bind(self, slot: QueueEntry, processor: Processor) -> None:
        slot.bound = True
        self.datapath.hold(slot, processor)

    def _move_burst(self, queue: EngineQueue, slot: QueueEntry) -> None:
        route, now_ps = slot.route, self.events.now_ps
        size_bytes = min(slot.unmoved_bytes, self.burst_bytes)
        local_bytes = slot.unmoved_local_bytes
        if local_bytes == slot.unmoved_bytes:
            local_bytes = size_bytes
        elif size_bytes < slot.unmoved_bytes:
            local_bytes = local_bytes * size_bytes // slot.unmoved_bytes
        slot.unmoved_bytes -= size_bytes
        slot.unmoved_local_bytes -= local_bytes
        slot.due_ps = book_route(route, now_ps, size_bytes, local_bytes)
        if self.pace is None or self._slow(slot):
            slot.outer_ps += (slot.due_ps - now_ps) * route.held_outside
            if slot.unmoved_bytes:
                self.at(slot.due_ps, slot, BURST)
            else:
                if slot.row.priority:
                    contend(route, slot.row.priority, -1)
                # The engine is free for its next move while this one's last bytes are on their way.
                queue.busy = False
                queue.free_ps = slot.due_ps
                self.complete(slot, slot.due_ps + route.latency_ps)

    def _slow(self, slot: QueueEntry) -> bool:
        """Put off a slot's `due_ps` by the chip's pace. False if it will never come."""
        assert self.pace is not None
        due_ps = self.pace.end_ps(self.events.now_ps, slot.due_ps - self.events.now_ps)
        if due_ps == NEVER_PS:
            self.stopped = True
            return False
        slot.due_ps = due_ps
        return True
