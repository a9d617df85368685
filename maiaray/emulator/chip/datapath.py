"""The values side of an instruction: it reads its operands as they were when it started, and its
results appear when it ends.

Operands are not copied at the start. They stay windows on memory, and are copied only if some
other instruction is about to write over them, which a correct program never causes.
"""

from collections.abc import Iterator

import cython
import numpy as np

from maiaray.emulator.chip.arithmetic import Execute, executor
from maiaray.emulator.chip.backlog import Backlog
from maiaray.emulator.chip.memory import Memory
from maiaray.emulator.chip.probes import Probes
from maiaray.emulator.chip.running import Running
from maiaray.emulator.chip.windows import Content, Window
from maiaray.emulator.isa.expr import Int
from maiaray.emulator.isa.program import Instruction, Opcode, Operand, Program
from maiaray.numerics.formats import Array
from maiaray.systems.schema import System

if not cython.compiled:
    from maiaray.emulator.chip.rows import value_of
    from maiaray.emulator.chip.state import Processor, QueueEntry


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


class Recipe:
    """What all runs of one instruction share."""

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
        self._recipes: list[Recipe | None] = []
        self._contents: dict[int, Content] = {}
        self._last_key = -1
        self._backlogs: list[Backlog] = []
        """By queue."""

    def admit(self, program: Program) -> None:
        """A launch begins."""
        if program is not self._program:
            self.memory.admit(program)
            self._program = program
            self._recipes = [None] * len(program.instructions)
        self._contents, self._last_key, self._backlogs = {}, -1, []
        self._seed = (self._seed[0], self._seed[1], self._seed[2] + 1)

    def write(self, name: str, offset_bytes: int, content: Array) -> None:
        """The host fills a buffer. Without values, only control buffers keep it."""
        if self.values or self.memory.buffer(name).control:
            target = self.memory.content(name)[offset_bytes : offset_bytes + content.nbytes]
            target.view(content.dtype).reshape(content.shape)[...] = content

    def hold(self, slot: QueueEntry, processor: Processor) -> None:
        """Work out an instruction's operands, at its issue."""
        span, queue = slot.row.numbers, processor.queues[slot.row.queue].index
        while len(self._backlogs) <= queue:
            self._backlogs.append(Backlog())
        numbers, formulas = self._backlogs[queue].add(span.count), processor.formulas + span.first
        for at in range(span.count):
            numbers[at] = value_of(processor.words, formulas[at])

    def load(self, slot: QueueEntry, processor: Processor) -> bool:
        """Do a plain load at its start, without windows. False if it is watched or goes wrong."""
        row, words = slot.row, processor.words
        recipe = self._recipes[row.index] or self._recipe(row.index)
        if not recipe.loads_int32:
            return False
        numbers = processor.formulas + row.numbers.first
        content = self._content(recipe.first_buffer, value_of(words, numbers[0]))
        value, last = content.int32_at(value_of(words, numbers[1])), row.numbers.count - 1
        words[row.loaded_register] = value
        return value_of(words, numbers[last - 1]) <= value <= value_of(words, numbers[last])

    def start(self, slot: QueueEntry) -> Running:
        """Of the oldest instruction that its queue holds."""
        row, count = slot.row.index, slot.row.numbers.count
        numbers = self._backlogs[slot.queue.index].take(count)
        recipe = self._recipes[row] or self._recipe(row)
        running = Running.__new__(Running)
        running.begin(row, slot.identity, recipe.reads, recipe.formats, self._seed)
        at = 0
        for operand in range(len(recipe.buffers)):
            content = self._content(recipe.buffers[operand], numbers[at])
            window = Window.__new__(Window)
            window.place(
                content, recipe.dtypes[operand], recipe.item_bytes[operand], numbers[at + 1]
            )
            window.length = numbers[at + 2]
            at += 3
            for _ in range(recipe.axes[operand]):
                window.add_axis(numbers[at], numbers[at + 1])
                at += 2
            if operand < recipe.reads:
                window.begin_reading()
            running.windows.append(window)
        for argument in range(at, count):
            running.arguments.append(numbers[argument])
        if recipe.receives:
            running.message = bytearray(running.windows[0].array().nbytes)
        return running

    def finish(self, running: Running, now_ps: int) -> int:
        """Write the results. A load gives its value instead."""
        recipe, windows = self._recipes[running.row], running.windows
        assert recipe is not None
        for operand in range(recipe.reads):
            windows[operand].end_reading()
        for operand in range(recipe.reads, recipe.touches):
            windows[operand].prepare_writing()
        loaded = 0
        if recipe.execute is not None:
            loaded = recipe.execute(running) or 0
        elif running.message is not None:
            for operand in range(recipe.touches):
                target = windows[operand].array()
                target[...] = np.frombuffer(running.message, target.dtype).reshape(target.shape)
        else:
            # Each target of a multicast copies the one before, which may have covered the source.
            for operand in range(1, recipe.touches):
                windows[operand].copy_from(windows[operand - 1])
        if self._stops_at_nan or len(windows) > recipe.touches:
            assert self._program is not None
            self.probes.inspect(self._program, running, now_ps)
        return loaded

    def _recipe(self, row: int) -> Recipe:
        assert self._program is not None
        recipe = Recipe(self._program.instructions[row], self._program)
        self._recipes[row] = recipe
        return recipe

    def _content(self, buffer: int, unit: int) -> Content:
        key = (buffer << 16) | unit
        if key == self._last_key:
            return self._last
        content = self._contents.get(key)
        if content is None:
            assert self._program is not None
            content = Content(self.memory.content(self._program.buffers[buffer].name, unit))
            self._contents[key] = content
        self._last: Content = content
        self._last_key = key
        return content
