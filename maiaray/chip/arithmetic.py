"""What each macro-instruction computes, one NumPy call or a few for the whole of it."""

from collections.abc import Callable
from functools import partial

import numpy as np

from maiaray.chip.vector import run_vector_program
from maiaray.errors import ProgramError
from maiaray.isa.expr import high
from maiaray.isa.program import Instruction, Opcode, Program, SourceLine
from maiaray.numerics.formats import Array, Format

Execute = Callable[[list[Array], list[Array], list[int]], int | None]
"""Takes windows on the inputs and outputs, as stored, and the evaluated arguments."""


def executor(instruction: Instruction, program: Program) -> Execute | None:
    """None where bytes only move."""
    reads = [operand.format for operand in instruction.inputs]
    writes = [operand.format for operand in instruction.outputs]
    source = program.sources[instruction.source]
    match instruction.opcode:
        case Opcode.COPY:
            return None if reads[0] is writes[0] else partial(_convert, reads[0], writes[0])
        case Opcode.GATHER:
            return partial(_gather, source)
        case Opcode.MULTIPLY:
            return partial(_multiply, reads[0], reads[1], writes[0])
        case Opcode.VECTOR:
            steps = program.vector_programs[high(instruction.arguments[0])]
            return partial(run_vector_program, steps, reads, writes)
        case Opcode.LOAD:
            return partial(_load, source)
    return None


def _convert(
    source: Format, target: Format, inputs: list[Array], outputs: list[Array], _: list[int]
) -> None:
    outputs[0][...] = target.encode(source.decode(inputs[0]))


def _gather(
    source: SourceLine, inputs: list[Array], outputs: list[Array], arguments: list[int]
) -> None:
    table, indices = inputs
    first_row, fill = arguments
    rows = indices.astype(np.int64) - first_row
    present = (rows >= 0) & (rows < len(table))
    if not (fill or present.all()):
        raise ProgramError(
            f"{source}: the gather asks for row {indices[~present][0]}, but the table has rows "
            f"{first_row} to {first_row + len(table) - 1}."
        )
    gathered = np.zeros_like(outputs[0])
    gathered[present] = table[rows[present]]
    outputs[0][...] = gathered


def _multiply(
    left: Format,
    right: Format,
    result: Format,
    inputs: list[Array],
    outputs: list[Array],
    arguments: list[int],
) -> None:
    accumulate, transposed = arguments
    factor = right.decode(inputs[1])
    total = left.decode(inputs[0]) @ (factor.T if transposed else factor)
    if accumulate:
        total += result.decode(outputs[0])
    outputs[0][...] = result.encode(total)


def _load(source: SourceLine, inputs: list[Array], _: list[Array], arguments: list[int]) -> int:
    value = int(inputs[0].flat[0])
    least, most = arguments[2:]
    if not least <= value <= most:
        raise ProgramError(
            f"{source}: the control buffer holds {value}, outside the declared {least} to {most}."
        )
    return value
