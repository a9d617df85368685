"""The values side of an instruction: it reads its operands as they were when it started, and its
results appear when it ends.

Operands are not copied at the start. They stay windows on memory, and are copied only if some
other instruction is about to write over them, which a correct program never causes.
"""

from collections.abc import Iterator

import numpy as np

from maiaray.chip.arithmetic import Execute, executor
from maiaray.chip.memory import Memory
from maiaray.chip.registers import Registers
from maiaray.chip.windows import Content, Window
from maiaray.isa.expr import Int
from maiaray.isa.program import Instruction, Opcode, Program
from maiaray.numerics.formats import Array
from maiaray.systems.schema import System


def operand_numbers(instruction: Instruction) -> Iterator[Int]:
    """What `Datapath.bind` has evaluated, in order."""
    for operand in (*instruction.inputs, *instruction.outputs):
        yield from (operand.unit, operand.offset_bytes)
        for pair in zip(operand.stored_shape, operand.strides_bytes, strict=True):
            yield from pair
    yield from instruction.arguments


class Recipe:
    """What all runs of one instruction share."""

    def __init__(self, instruction: Instruction, program: Program) -> None:
        operands = (*instruction.inputs, *instruction.outputs)
        self.reads = len(instruction.inputs)
        self.buffers = [operand.buffer for operand in operands]
        self.axes = [len(operand.shape) for operand in operands]
        self.dtypes = [operand.format.storage for operand in operands]
        self.receives = instruction.opcode == Opcode.RECEIVE
        self.execute: Execute | None = executor(instruction, program)


class Running:
    """An instruction between its issue and its end."""

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.windows: list[Window] = []
        self.arguments: list[int] = []
        self.message: bytearray | None = None
        """A receive's bytes, which the NIC fills."""

    def outgoing(self) -> bytes:
        """A send's bytes."""
        return self.windows[0].array().tobytes()


class Datapath:
    def __init__(self, system: System, values: bool) -> None:
        self.memory = Memory(system)
        self._values = values
        self._program: Program | None = None
        self._recipes: list[Recipe | None] = []
        self._contents: dict[int, Content] = {}

    def admit(self, program: Program) -> None:
        if program is not self._program:
            self.memory.admit(program)
            self._program = program
            self._recipes = [None] * len(program.instructions)
        self._contents = {}

    def write(self, name: str, offset_bytes: int, content: Array) -> None:
        """The host writes into HBM. Without values, only control buffers keep it."""
        if self._values or self.memory.buffer(name).control:
            target = self.memory.content(name)[offset_bytes : offset_bytes + content.nbytes]
            target.view(content.dtype).reshape(content.shape)[...] = content

    def bind(self, index: int, references: list[int], registers: Registers) -> Running:
        """Work out an instruction's windows, at its issue."""
        recipe = self._recipes[index] or self._recipe(index)
        running = Running(recipe)
        at = 0
        for operand in range(len(recipe.buffers)):
            content = self._content(recipe.buffers[operand], registers.value(references[at]))
            window = Window.__new__(Window)
            window.place(content, recipe.dtypes[operand], registers.value(references[at + 1]))
            at += 2
            for _ in range(recipe.axes[operand]):
                window.add_axis(
                    registers.value(references[at]), registers.value(references[at + 1])
                )
                at += 2
            running.windows.append(window)
        for argument in range(at, len(references)):
            running.arguments.append(registers.value(references[argument]))
        return running

    def start(self, running: Running) -> None:
        for operand in range(running.recipe.reads):
            running.windows[operand].begin_reading()
        if running.recipe.receives:
            running.message = bytearray(running.windows[0].array().nbytes)

    def finish(self, running: Running) -> int:
        """Write the results. A load gives its value instead."""
        recipe, windows = running.recipe, running.windows
        for operand in range(recipe.reads):
            windows[operand].end_reading()
        for operand in range(recipe.reads, len(windows)):
            windows[operand].prepare_writing()
        if recipe.execute is not None:
            arrays = [window.array() for window in windows]
            inputs, outputs = arrays[: recipe.reads], arrays[recipe.reads :]
            return recipe.execute(inputs, outputs, running.arguments) or 0
        if running.message is not None:
            target = windows[0].array()
            target[...] = np.frombuffer(running.message, target.dtype).reshape(target.shape)
        elif len(windows) == 2:
            windows[1].copy_from(windows[0])
        return 0

    def _recipe(self, index: int) -> Recipe:
        assert self._program is not None
        recipe = Recipe(self._program.instructions[index], self._program)
        self._recipes[index] = recipe
        return recipe

    def _content(self, buffer: int, unit: int) -> Content:
        key = (buffer << 16) | unit
        content = self._contents.get(key)
        if content is None:
            assert self._program is not None
            content = Content(self.memory.content(self._program.buffers[buffer].name, unit))
            self._contents[key] = content
        return content
