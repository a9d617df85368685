"""The values side of an instruction: it reads its operands as they were when it started, and its
results appear when it ends.

Operands are not copied at the start. They stay windows on memory, and are copied only if some
other instruction is about to write over them, which a correct program never causes.
"""

from collections.abc import Iterator

import cython
import numpy as np

from maiaray.emulator.chip.arithmetic import Execute, executor
from maiaray.emulator.chip.bound_operands import BoundOperands
from maiaray.emulator.chip.buffer_bytes import BufferBytes
from maiaray.emulator.chip.memory import Memory
from maiaray.emulator.chip.operand_fifo import OperandFifo
from maiaray.emulator.chip.value_probes import Probes
from maiaray.emulator.chip.windows import DataWindow
from maiaray.emulator.isa.expr import Int
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Instruction, Opcode, Operand, Program
from maiaray.numerics.formats import Array
from maiaray.systems.schema import System

if not cython.compiled:
    from maiaray.emulator.chip.microcode_structs import value_of
    from maiaray.emulator.chip.state_structs import Processor, QueueEntry


def _bound_operands(instruction: Instruction) -> tuple[Operand, ...]:
    watched = [watch.operand for watch in instruction.watches]
    return (*instruction.inputs, *instruction.outputs, *watched)


def operand_numbers(instruction: Instruction) -> Iterator[Int]:
    """What `Datapath.hold` works out, in order."""
    for operand in _bound_operands(instruction):
        yield from (operand.unit, operand.offset_bytes, operand.row_length)
        for pair in zip(operand.stored_shape, operand.strides_bytes, strict=True):
            yield from pair
    yield from instruction.arguments


class InstructionPlan:
    """What the datapath works out once for an instruction, and reuses each time it runs."""

    def __init__(self, instruction: Instruction, program: Program) -> None:
        operands = _bound_operands(instruction)
        self.reads = len(instruction.inputs)
        self.touches = self.reads + len(instruction.outputs)
        self.buffers = [operand.buffer for operand in operands]
        self.first_buffer = self.buffers[0] if operands else -1
        self.axes = [len(operand.shape) for operand in operands]
        self.formats = [operand.format for operand in operands]
        self.dtypes = [operand.format.storage for operand in operands]
        self.item_bytes = [dtype.itemsize for dtype in self.dtypes]
        self.loads_int32 = instruction.opcode == Opcode.LOAD and self.dtypes == [np.int32]
        self.receives = instruction.opcode == Opcode.RECEIVE
        self.execute: Execute | None = executor(instruction, program)


class Datapath:
    def __init__(self, system: System, values: bool, seed: tuple[int, int], probes: Probes) -> None:
        """`seed` is the run's and the chip's."""
        self.memory = Memory(system)
        self.values = values
        self.probes = probes
        self._stops_at_nan = probes.stops_at_nan
        self._seed = (*seed, 0)
        self._program: Program | None = None
        self._plans: list[InstructionPlan | None] = []
        self._contents: dict[int, BufferBytes] = {}
        self._written: set[int] = set()
        """The buffers that the program's instructions write, in a run with values."""
        self._last_key = -1
        self._fifos: list[OperandFifo] = []
        """By queue."""

    def admit(self, program: Program) -> None:
        """A launch begins."""
        if program is not self._program:
            self.memory.admit(program)
            self._program = program
            self._plans = [None] * len(program.instructions)
            self._contents, self._last_key = {}, -1
            if self.values:
                self._written = {
                    out.buffer for each in program.instructions for out in each.outputs
                }
        self._fifos = []
        self._seed = (self._seed[0], self._seed[1], self._seed[2] + 1)

    def content(self, name: str) -> Array:
        """For the host to read or write, between launches."""
        stored = self.memory.content(name)
        for each in self._contents.values():
            each.detach(stored)
        return stored

    def write(self, name: str, offset_bytes: int, content: Array) -> None:
        """The host fills a buffer. Without values, only control buffers keep it."""
        if self.values or self.memory.buffer(name).control:
            target = self.content(name)[offset_bytes : offset_bytes + content.nbytes]
            target.view(content.dtype).reshape(content.shape)[...] = content

    def hold(self, entry: QueueEntry, processor: Processor) -> None:
        """Work out an instruction's operands, at its issue."""
        span, queue = entry.row.numbers, processor.queues[entry.row.queue].index
        while len(self._fifos) <= queue:
            self._fifos.append(OperandFifo())
        numbers, formulas = self._fifos[queue].add(span.count), processor.formulas + span.first
        for at in range(span.count):
            numbers[at] = value_of(processor.words, formulas[at])

    def load(self, entry: QueueEntry, processor: Processor) -> bool:
        """Do a plain load at its start, without windows. False if it is watched or goes wrong."""
        row, words = entry.row, processor.words
        plan = self._plans[row.index] or self._plan(row.index)
        if not plan.loads_int32:
            return False
        numbers = processor.formulas + row.numbers.first
        content = self._content(plan.first_buffer, value_of(words, numbers[0]))
        value, last = content.int32_at(value_of(words, numbers[1])), row.numbers.count - 1
        words[row.loaded_register] = value
        return value_of(words, numbers[last - 1]) <= value <= value_of(words, numbers[last])

    def start(self, entry: QueueEntry) -> BoundOperands:
        """Bind the operands of a queue's oldest held instruction to memory."""
        row, count = entry.row.index, entry.row.numbers.count
        numbers = self._fifos[entry.queue.index].take(count)
        plan = self._plans[row] or self._plan(row)
        running = BoundOperands.__new__(BoundOperands)
        running.begin(row, entry.identity, plan.reads, plan.formats, self._seed)
        at = 0
        for operand in range(len(plan.buffers)):
            content = self._content(plan.buffers[operand], numbers[at])
            window = DataWindow.__new__(DataWindow)
            window.place(content, plan.dtypes[operand], plan.item_bytes[operand], numbers[at + 1])
            window.length = numbers[at + 2]
            at += 3
            for _ in range(plan.axes[operand]):
                window.add_axis(numbers[at], numbers[at + 1])
                at += 2
            if operand < plan.reads:
                window.begin_reading()
            running.windows.append(window)
        for argument in range(at, count):
            running.arguments.append(numbers[argument])
        if plan.receives:
            running.message = bytearray(running.windows[0].array().nbytes)
        return running

    def finish(self, running: BoundOperands, now_ps: int) -> int:
        """Write the results. A load gives its value instead."""
        plan, windows = self._plans[running.row], running.windows
        assert plan is not None
        for operand in range(plan.reads):
            windows[operand].end_reading()
        for operand in range(plan.reads, plan.touches):
            windows[operand].prepare_writing()
            if plan.execute is not None or running.message is not None:
                windows[operand].materialise()
        loaded = 0
        if plan.execute is not None:
            loaded = plan.execute(running) or 0
        elif running.message is not None:
            for operand in range(plan.touches):
                target = windows[operand].array()
                target[...] = np.frombuffer(running.message, target.dtype).reshape(target.shape)
        else:
            # Each target of a multicast copies the one before, which may have covered the source.
            for operand in range(1, plan.touches):
                windows[operand].copy_from(windows[operand - 1])
        if self._stops_at_nan or len(windows) > plan.touches:
            assert self._program is not None
            for operand in range(plan.touches, len(windows)):
                windows[operand].resolve()
            self.probes.inspect(self._program, running, now_ps)
        return loaded

    def _plan(self, row: int) -> InstructionPlan:
        assert self._program is not None
        plan = InstructionPlan(self._program.instructions[row], self._program)
        self._plans[row] = plan
        return plan

    def _content(self, buffer: int, unit: int) -> BufferBytes:
        key = (buffer << 16) | unit
        if key == self._last_key:
            return self._last
        content = self._contents.get(key)
        if content is None:
            assert self._program is not None
            own = self._program.buffers[buffer]
            # Such a buffer is dropped with its program, and only instructions and the host read it.
            may_alias = own.level != Level.DEVICE and not (own.persistent or own.control)
            stored = self.memory.content(own.name, unit)
            content = BufferBytes(stored, buffer not in self._written, may_alias)
            self._contents[key] = content
        self._last: BufferBytes = content
        self._last_key = key
        return content
