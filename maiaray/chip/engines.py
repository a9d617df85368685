"""The chip: each instruction takes its modelled time and, with values, does its work."""

from array import array
from collections.abc import Mapping

from maiaray.chip import rows, sequencer
from maiaray.chip.control import ControlProcessor, EngineQueue
from maiaray.chip.datapath import Datapath
from maiaray.chip.interconnect import Interconnect
from maiaray.chip.listing import Listing
from maiaray.chip.meters import Meter
from maiaray.chip.pace import Pace
from maiaray.chip.recording import record_indexed, record_instruction, record_operands
from maiaray.chip.rows import Slot
from maiaray.chip.sequencer import Sequencer
from maiaray.sim.clock import duration_ps
from maiaray.sim.events import NEVER_PS, EventQueue, Handler
from maiaray.systems.schema import System
from maiaray.trace.records import Recorder
from maiaray.trace.words import OPERATION_WORDS

_COMPUTE, _MOVE, _SEND, _RECEIVE, _LOAD = (
    rows.COMPUTE,
    rows.MOVE,
    rows.SEND,
    rows.RECEIVE,
    rows.LOAD,
)
_FINISH, _BURST = sequencer.FINISH, sequencer.BURST
_METERS, _ISSUES, _OPERAND_BYTES = len(Meter), int(Meter.ISSUES), int(Meter.OPERAND_BYTES)
_TENSOR_CYCLES, _VECTOR_CYCLES = int(Meter.TENSOR_CYCLES), int(Meter.VECTOR_CYCLES)
_OPERATION_WIDTH = len(OPERATION_WORDS)


class NetworkPort(Handler):
    """Where sends and receives leave the chip. It answers through `Chip.complete`."""

    def post(self, slot: Slot, channel: int, sending: bool) -> None:
        raise TypeError("this chip has no network")

    def signal(self, peer: int, semaphore: int, amount: int) -> None:
        raise TypeError("this chip has no network")


class Chip(Sequencer):
    def __init__(
        self,
        chip: int,
        system: System,
        events: EventQueue,
        recorder: Recorder,
        datapath: Datapath,
        pace: Pace | None = None,
    ) -> None:
        Sequencer.__init__(self, chip, events, Interconnect(system))
        self.recorder = recorder
        self.datapath = datapath
        self.port = NetworkPort()
        self.burst_bytes = system.noc.burst_bytes
        self.retired = 0
        self.pace = pace
        self.stopped = False
        """It is down for good, with work left."""
        self.signalled = False
        """Another chip has changed a semaphore, which no prediction could know."""
        self.meters = array(
            "q", bytes(8 * _METERS * (1 + system.chip.clusters + system.chip.tiles))
        )

    def begin(self, listing: Listing, rank: int, arguments: Mapping[str, int], at_ps: int) -> None:
        """Start the control processors on a program."""
        if self.listing is not listing:
            if any(each.stacks or each.split for each in listing.program.buffers):
                self.interconnect.separate_stacks()
            self.install(listing)
        self.clear()
        self.counts = array("q", listing.initial_counts)
        self.operations = array("q", bytes(8 * _OPERATION_WIDTH * listing.operations))
        self.end_ps = at_ps
        self.prioritised = listing.prioritised
        for processor in self.processors:
            processor.restart(at_ps)
            for register, value in listing.first_registers(processor.place, rank, arguments):
                processor.registers.write(register, value)
            self.issue(processor)

    def end(self) -> None:
        """The launch is over."""
        for processor in self.processors:
            self.meters[processor.place * _METERS + _ISSUES] += processor.decoded

    def complete(self, slot: Slot, at_ps: int) -> None:
        slot.due_ps = at_ps
        self.at(at_ps, slot.index, _FINISH)

    def take_signal(self, semaphore: int, amount: int) -> None:
        """From another chip."""
        self.signalled = True
        self.increment(semaphore, amount, -1)

    def export_signal(self, peer: int, semaphore: int, amount: int) -> None:
        self.port.signal(peer, semaphore, amount)

    def refuse(self, processor: ControlProcessor) -> None:
        raise self.listing.refusal(self.chip, processor)

    def prepare(self, slot: Slot, processor: ControlProcessor) -> None:
        row, registers = slot.row, processor.registers
        slot.operation = registers.value(row.operation)
        slot.peer = registers.value(row.peer)
        if self.recorder.keeps_instructions:
            slot.resumed_by, slot.outer_ps = processor.resumed_by, 0
        if not slot.active:
            return
        if row.action == _COMPUTE:
            at = processor.place * _METERS
            effort = registers.value(row.effort)
            self.meters[at + row.meter] += effort
            if row.on_tensor_unit:
                self.operations[slot.operation * _OPERATION_WIDTH + 8] += effort
            self.meters[at + _OPERAND_BYTES] += registers.value(row.local_bytes)
            self.meters[at + (_TENSOR_CYCLES if row.on_tensor_unit else _VECTOR_CYCLES)] += (
                slot.work
            )
        elif row.action == _SEND:
            slot.path = registers.value(row.path)
        else:
            slot.unmoved_local_bytes = registers.value(row.local_bytes)
        if self.datapath.values or row.control_only:
            slot.values = self.datapath.bind(row.index, slot.identity, row.numbers, registers)
        if self.recorder.keeps_instructions:
            record_operands(self.recorder.operands, self.chip, slot, registers)

    def launch(self, queue: EngineQueue, slot: Slot) -> None:
        action = slot.row.action
        if slot.values is not None:
            self.datapath.start(slot.values)
        if slot.indexed is not None:
            record_indexed(self.recorder.operands, self.chip, slot)
        if _SEND <= action <= _RECEIVE:
            self.port.post(slot, queue.lane, action == _SEND)
            return
        queue.busy = True
        if action != _MOVE:
            slot.due_ps = slot.start_ps + duration_ps(slot.work, queue.processor.clock_hz)
            if self.pace is None or self._slow(slot):
                self.at(slot.due_ps, slot.index, _FINISH)
            return
        slot.unmoved_bytes = slot.work
        if slot.row.priority and slot.route is not None:
            slot.route.contend(slot.row.priority, 1)
        self.burst(queue, slot)

    def burst(self, queue: EngineQueue, slot: Slot) -> None:
        route = slot.route
        assert route is not None
        now_ps = self.events.now_ps
        if self.prioritised:
            until_ps = route.yield_until_ps(slot.row.priority)
            if until_ps > now_ps:
                slot.due_ps = until_ps
                self.at(until_ps, slot.index, _BURST)
                return
        size_bytes = min(slot.unmoved_bytes, self.burst_bytes)
        local_bytes = slot.unmoved_local_bytes
        if local_bytes == slot.unmoved_bytes:
            local_bytes = size_bytes
        elif size_bytes < slot.unmoved_bytes:
            local_bytes = local_bytes * size_bytes // slot.unmoved_bytes
        slot.unmoved_bytes -= size_bytes
        slot.unmoved_local_bytes -= local_bytes
        slot.due_ps = route.book(now_ps, size_bytes, local_bytes)
        if self.pace is not None and not self._slow(slot):
            return
        if route.held_outside and self.recorder.keeps_instructions:
            slot.outer_ps += slot.due_ps - now_ps
        if slot.unmoved_bytes:
            self.at(slot.due_ps, slot.index, _BURST)
            return
        if slot.row.priority:
            route.contend(slot.row.priority, -1)
        # The engine is free for its next move while this one's last bytes are on their way.
        queue.busy = False
        queue.free_ps = slot.due_ps
        self.complete(slot, slot.due_ps + route.latency_ps)

    def retire(self, queue: EngineQueue, slot: Slot) -> None:
        self.end_ps = self.events.now_ps
        self.retired += 1
        row = slot.row
        if slot.values is not None:
            loaded = self.datapath.finish(slot.values, self.end_ps)
            slot.values = None
            if row.action == _LOAD:
                registers = queue.processor.registers
                registers.write(registers.value(row.register), loaded)
        self.recorder.digest.add(
            self.chip, slot.identity, row.index, slot.work, slot.start_ps, self.end_ps
        )
        if slot.active:
            self._count(slot)
        if self.recorder.keeps_instructions:
            record_instruction(
                self.recorder.instructions, self.chip, slot, self.end_ps, queue.last_retired
            )

    def _slow(self, slot: Slot) -> bool:
        """Put off a slot's `due_ps` by the chip's pace. False if it will never come."""
        assert self.pace is not None
        due_ps = self.pace.end_ps(self.events.now_ps, slot.due_ps - self.events.now_ps)
        if due_ps == NEVER_PS:
            self.stopped = True
            return False
        slot.due_ps = due_ps
        return True

    def _count(self, slot: Slot) -> None:
        """Add to the words of the slot's operation."""
        at = slot.operation * _OPERATION_WIDTH
        if self.operations[at] == 0 or slot.start_ps < self.operations[at + 1]:
            self.operations[at + 1] = slot.start_ps
        self.operations[at] += 1
        self.operations[at + 2] = self.end_ps
        if slot.row.action == _COMPUTE:
            # The vector processor may prepare weights long before their activations come.
            multiplied, on_tensor_unit = self.operations[at + 3] != 0, slot.row.on_tensor_unit
            if self.operations[at + 7] == 0 or (on_tensor_unit and not multiplied):
                self.operations[at + 7] = slot.start_ps
            elif on_tensor_unit == multiplied:
                self.operations[at + 7] = min(self.operations[at + 7], slot.start_ps)
            self.operations[at + (3 if on_tensor_unit else 4)] += slot.work
        if slot.row.reads_hbm:
            self.operations[at + 5] += slot.work
        if slot.row.writes_hbm:
            self.operations[at + 6] += slot.work
