"""What each macro-instruction computes, one NumPy call or a few for the whole of it."""

from collections.abc import Callable
from functools import partial
from itertools import product

import numpy as np

from maiaray.emulator.chip.bound_operands import BoundOperands
from maiaray.emulator.chip.vector import PreparedProgram
from maiaray.emulator.isa.expr import high
from maiaray.emulator.isa.program import Instruction, Opcode, Program, SourceLine
from maiaray.numerics.formats import Array

Execute = Callable[[BoundOperands], int | None]


def executor(instruction: Instruction, program: Program) -> Execute | None:
    """None where bytes only move."""
    source = program.sources[instruction.source]
    match instruction.opcode:
        case Opcode.COPY:
            converts = instruction.inputs[0].format is not instruction.outputs[0].format
            return _reshape if converts or instruction.arguments else None
        case Opcode.GATHER:
            return partial(_gather, source)
        case Opcode.SCATTER:
            return partial(_scatter, source)
        case Opcode.MULTIPLY:
            return _multiply
        case Opcode.CONVOLVE:
            return _convolve
        case Opcode.VECTOR:
            steps = program.vector_programs[high(instruction.arguments[0])]
            return PreparedProgram(steps, instruction, source)
        case Opcode.LOAD:
            return partial(_load, source)
    return None


def _reshape(running: BoundOperands) -> None:
    if not running.arguments:
        running.write(0, running.read_exact(0))
        return
    transpose, stochastic, saturate = running.arguments
    source, target = running.formats[:2]
    if source is target and saturate < 0 and not (transpose and source.group > 1):
        # Nothing is converted, so an infinity stays one even in a format that saturates.
        stored = running.stored(0)
        running.stored(1)[...] = stored.swapaxes(-1, -2) if transpose else stored
        return
    values = running.read_exact(0)
    running.write(
        0,
        values.swapaxes(-1, -2) if transpose else values,
        saturate=None if saturate < 0 else bool(saturate),
        random=running.random() if stochastic else None,
    )


def _rows(source: SourceLine, running: BoundOperands, table: Array) -> tuple[Array, Array]:
    """Which of the indices lie in the table, and the rows that those choose."""
    indices = running.stored(1)
    first_row, lenient = running.arguments
    rows = indices.astype(np.int64) - first_row
    present = (rows >= 0) & (rows < len(table))
    if not (lenient or present.all()):
        raise source.error(
            f"the indices ask for row {indices[~present][0]}, but the table has rows "
            f"{first_row} to {first_row + len(table) - 1}.",
            kind="out-of-bounds",
        )
    return present, rows[present]


def _gather(source: SourceLine, running: BoundOperands) -> None:
    table, target = running.stored(0), running.stored(2)
    present, rows = _rows(source, running, table)
    gathered = np.zeros_like(target)
    gathered[present] = table[rows]
    target[...] = gathered


def _scatter(source: SourceLine, running: BoundOperands) -> None:
    table = running.stored(2)
    present, rows = _rows(source, running, table)
    table[rows] = running.stored(0)[present]


def _multiply(running: BoundOperands) -> None:
    accumulate, transposed = running.arguments
    total = running.product(bool(transposed))
    if accumulate:
        total += running.read(2)
    running.write(0, total)


def _convolve(running: BoundOperands) -> None:
    accumulate, *geometry = running.arguments
    strides, dilations, paddings = geometry[:2], geometry[2:4], geometry[4:]
    image, filters, old = running.read(0), running.read(1), running.read(2)
    total = old.copy() if accumulate else np.zeros_like(old)
    for tap in product(*map(range, filters.shape[1:3])):
        written, taken = [], []
        for axis in range(2):
            shift, stride = tap[axis] * dilations[axis] - paddings[axis], strides[axis]
            first = max(-(shift // stride), 0)
            stop = max(min(-((shift - image.shape[axis]) // stride), total.shape[axis]), first)
            written.append(slice(first, stop))
            taken.append(slice(first * stride + shift, stop * stride + shift, stride))
        total[tuple(written)] += image[tuple(taken)] @ filters[:, tap[0], tap[1]].T
    running.write(0, total)


def _load(source: SourceLine, running: BoundOperands) -> int:
    value = int(running.stored(0).flat[0])
    least, most = running.arguments[2:]
    if not least <= value <= most:
        raise source.error(
            f"the control buffer holds {value}, outside the declared {least} to {most}.",
            kind="out-of-bounds",
        )
    return value
