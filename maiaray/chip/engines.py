"""The chip: each instruction takes its modelled time and, with values, does its work."""

from array import array
from collections.abc import Mapping

from maiaray.chip import rows, sequencer
from maiaray.chip.control import ControlProcessor, EngineQueue
from maiaray.chip.datapath import Datapath
from maiaray.chip.interconnect import HBM_PLACE, Interconnect
from maiaray.chip.listing import Listing
from maiaray.chip.registers import Registers
from maiaray.chip.rows import Slot
from maiaray.chip.sequencer import Sequencer
from maiaray.errors import ProgramError
from maiaray.sim.clock import duration_ps
from maiaray.sim.events import EventQueue, Handler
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
_HBM_PLACE = HBM_PLACE
_OPERATION_WIDTH = len(OPERATION_WORDS)


class NetworkPort(Handler):
    """Where sends and receives leave the chip. It answers through `Chip.complete`."""

    def post(self, slot: Slot, channel: int, sending: bool) -> None:
        raise TypeError("this chip has no network")


class Chip(Sequencer):
    def __init__(
        self, chip: int, system: System, events: EventQueue, recorder: Recorder, values: bool
    ) -> None:
        Sequencer.__init__(self, chip, events, Interconnect(system))
        self.recorder = recorder
        self.values = values
        self.datapath = Datapath(system, values)
        self.port = NetworkPort()
        self.burst_bytes = system.noc.burst_bytes
        self.retired = 0

    def begin(self, listing: Listing, rank: int, arguments: Mapping[str, int], at_ps: int) -> None:
        """Start the control processors on a program."""
        if self.listing is not listing:
            self.install(listing)
        self.clear()
        self.counts = array("q", listing.initial_counts)
        self.operations = array("q", bytes(8 * _OPERATION_WIDTH * listing.operations))
        self.end_ps = at_ps
        for processor in self.processors:
            processor.restart(at_ps)
            for register, value in listing.first_registers(processor.place, rank, arguments):
                processor.registers.write(register, 0, value)
            self.issue(processor)

    def complete(self, slot: Slot, at_ps: int) -> None:
        slot.due_ps = at_ps
        self.at(at_ps, slot.index, _FINISH)

    def refuse(self, processor: ControlProcessor) -> None:
        raise ProgramError(self.listing.explain_refusal(self.chip, processor))

    def prepare(self, slot: Slot, registers: Registers) -> None:
        row = slot.row
        slot.operation = registers.value(row.operation)
        if not slot.active:
            return
        slot.peer = registers.value(row.peer)
        if self.values or row.control_only:
            slot.values = self.datapath.bind(row.index, row.numbers, registers)
        if self.recorder.keeps_instructions:
            for first in range(0, len(row.accesses), 6):
                self.recorder.operands.put(self.chip)
                self.recorder.operands.put(slot.identity)
                for word in range(first, first + 6):
                    self.recorder.operands.put(registers.value(row.accesses[word]))

    def launch(self, queue: EngineQueue, slot: Slot) -> None:
        action = slot.row.action
        if slot.values is not None:
            self.datapath.start(slot.values)
        if _SEND <= action <= _RECEIVE:
            self.port.post(slot, queue.lane, action == _SEND)
            return
        queue.busy = True
        if action == _MOVE:
            slot.unmoved_bytes = slot.work
            self.burst(queue, slot)
        else:
            self.complete(slot, slot.start_ps + duration_ps(slot.work, self.clock_hz))

    def burst(self, queue: EngineQueue, slot: Slot) -> None:
        route = slot.route
        assert route is not None
        size_bytes = min(slot.unmoved_bytes, self.burst_bytes)
        slot.unmoved_bytes -= size_bytes
        slot.due_ps = route.book(self.events.now_ps, size_bytes)
        if slot.unmoved_bytes:
            self.at(slot.due_ps, slot.index, _BURST)
        else:
            # The engine is free for its next move while this one's last bytes are on their way.
            queue.busy = False
            queue.free_ps = slot.due_ps
            self.complete(slot, slot.due_ps + route.latency_ps)

    def retire(self, queue: EngineQueue, slot: Slot) -> None:
        self.end_ps = self.events.now_ps
        self.retired += 1
        row = slot.row
        if slot.values is not None:
            loaded = self.datapath.finish(slot.values)
            slot.values = None
            if row.action == _LOAD:
                registers = queue.processor.registers
                registers.write(registers.value(row.register), row.depth, loaded)
        self.recorder.digest.add(
            self.chip, slot.identity, row.index, slot.work, slot.start_ps, self.end_ps
        )
        if slot.active:
            self._count(slot)
        if self.recorder.keeps_instructions:
            words = self.recorder.instructions
            words.put(self.chip)
            words.put(slot.identity)
            words.put(row.index)
            words.put(slot.operation)
            words.put(slot.issued_ps)
            words.put(slot.start_ps)
            words.put(self.end_ps)
            words.put(slot.work)
            words.put(slot.released_by)

    def _count(self, slot: Slot) -> None:
        """Add to the words of the slot's operation."""
        at = slot.operation * _OPERATION_WIDTH
        if self.operations[at] == 0 or slot.start_ps < self.operations[at + 1]:
            self.operations[at + 1] = slot.start_ps
        self.operations[at] += 1
        self.operations[at + 2] = self.end_ps
        if slot.row.action == _COMPUTE:
            self.operations[at + (3 if slot.row.on_tensor_unit else 4)] += slot.work
        elif slot.row.action != _LOAD:
            if slot.source_place == _HBM_PLACE:
                self.operations[at + 5] += slot.work
            if slot.target_place == _HBM_PLACE:
                self.operations[at + 6] += slot.work
