"""The values side of an instruction: it reads its operands as they were when it started, and its
results appear when it ends.

Operands are not copied at the start. They stay windows on memory, and are copied only if some
other instruction is about to write over them, which a correct program never causes.
"""

from collections.abc import Iterator

import numpy as np

from maiaray.chip.arithmetic import Execute, executor
from maiaray.chip.memory import Memory
from maiaray.isa.expr import Int
from maiaray.isa.program import Instruction, Opcode, Program
from maiaray.numerics.formats import Array
from maiaray.systems.schema import System


def operand_numbers(instruction: Instruction) -> Iterator[Int]:
    """What `Datapath.start` needs evaluated, in order."""
    for operand in (*instruction.inputs, *instruction.outputs):
        yield from (operand.unit, operand.offset_bytes)
        yield from (*operand.stored_shape, *operand.strides_bytes)
    yield from instruction.arguments


class Running:
    """An instruction between its start and its end."""

    __slots__ = ("arguments", "execute", "inputs", "message", "outputs", "read", "written")

    def __init__(self, execute: Execute | None) -> None:
        self.execute = execute
        self.inputs: list[Array] = []
        self.outputs: list[Array] = []
        self.read: list[set[Running]] = []
        self.written: list[set[Running]] = []
        self.arguments: list[int] = []
        self.message = bytearray()
        """A receive's bytes, which the NIC fills."""

    def outgoing(self) -> bytes:
        """A send's bytes."""
        return self.inputs[0].tobytes()


class Datapath:
    def __init__(self, system: System, values: bool) -> None:
        self.memory = Memory(system)
        self._values = values
        self._program: Program | None = None
        self._executors: dict[int, Execute | None] = {}
        self._readers: dict[tuple[int, int], set[Running]] = {}

    def admit(self, program: Program) -> None:
        if program is not self._program:
            self.memory.admit(program)
            self._program = program
            self._executors = {}
        self._readers = {}

    def write(self, name: str, offset_bytes: int, content: Array) -> None:
        """The host writes into HBM. Without values, only control buffers keep it."""
        if self._values or self.memory.buffer(name).control:
            target = self.memory.content(name)[offset_bytes : offset_bytes + content.nbytes]
            target.view(content.dtype).reshape(content.shape)[...] = content

    def start(self, index: int, numbers: list[int]) -> Running:
        program = self._program
        assert program is not None
        instruction = program.instructions[index]
        if index not in self._executors:
            self._executors[index] = executor(instruction, program)
        running = Running(self._executors[index])
        at = 0
        for operands, windows, readers in (
            (instruction.inputs, running.inputs, running.read),
            (instruction.outputs, running.outputs, running.written),
        ):
            for operand in operands:
                unit, axes = numbers[at], len(operand.shape)
                shape = numbers[at + 2 : at + 2 + axes]
                content = self.memory.content(program.buffers[operand.buffer].name, unit)
                if 0 in shape:
                    windows.append(np.empty(shape, operand.format.storage))
                else:
                    strides = numbers[at + 2 + axes : at + 2 + 2 * axes]
                    windows.append(
                        np.ndarray(shape, operand.format.storage, content, numbers[at + 1], strides)
                    )
                readers.append(self._readers.setdefault((operand.buffer, unit), set()))
                at += 2 + 2 * axes
        running.arguments = numbers[at:]
        for others in running.read:
            others.add(running)
        if instruction.opcode == Opcode.RECEIVE:
            running.message = bytearray(running.outputs[0].nbytes)
        return running

    def finish(self, running: Running) -> int | None:
        """Write the results. A load gives its value instead."""
        for others in running.read:
            others.discard(running)
        for window, others in zip(running.outputs, running.written, strict=True):
            for other in others:
                for position, read in enumerate(other.inputs):
                    if np.may_share_memory(window, read):
                        other.inputs[position] = read.copy()
        if running.execute is not None:
            return running.execute(running.inputs, running.outputs, running.arguments)
        for window in running.outputs:
            window[...] = np.frombuffer(running.message, window.dtype).reshape(window.shape)
        return None
