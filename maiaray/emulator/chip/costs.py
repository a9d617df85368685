"""How much work an instruction is, from the same operands that its values come from."""

from typing import NamedTuple

from maiaray.emulator.chip.meters import Meter
from maiaray.emulator.chip.vector_costs import vector_work
from maiaray.emulator.isa.expr import Int, ceil_div, high, maximum, product, same
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Instruction, Opcode, Operand, Program
from maiaray.systems.schema import System

_BITS_PER_BYTE = 8


class Cost(NamedTuple):
    work: Int = 0
    """Cycles for the tensor unit, vector processor and control processor; bytes for the rest."""
    local_bytes: Int = 0
    """What passes through the ports of the tile's own SRAM."""
    meter: Meter = Meter.VECTOR_SLOTS
    effort: Int = 0
    """Multiply-adds, or the operations of 32-bit vector lanes."""


def cost(instruction: Instruction, program: Program, system: System) -> Cost:
    inputs, outputs = instruction.inputs, instruction.outputs
    match instruction.opcode:
        case Opcode.MULTIPLY:
            rows, columns = outputs[0].shape
            return _tensor_cost(instruction, rows, columns, inputs[0].shape[1], 1, system)
        case Opcode.CONVOLVE:
            # Each tap of the filter is a multiply of output pixels by channels.
            *pixels, filters = outputs[0].shape
            _, *taps, channels = inputs[1].shape
            return _tensor_cost(
                instruction, product(pixels), filters, channels, product(taps), system
            )
        case Opcode.VECTOR:
            steps = program.vector_programs[high(instruction.arguments[0])]
            cycles, slots = vector_work(steps, instruction, system.vector)
            return Cost(cycles, sum(each.size_bytes for each in (*inputs, *outputs)), effort=slots)
        case Opcode.COPY:
            # The reshaper sits at the tile's own end, so the other end's bytes are what travels.
            local, far = outputs[0], inputs[0]
            if _in_own_tile(far, program, system) and not _in_own_tile(local, program, system):
                local, far = far, local
            return Cost(far.size_bytes, local.size_bytes)
        case Opcode.GATHER | Opcode.RECEIVE:
            return Cost(outputs[0].size_bytes, outputs[0].size_bytes)
        case Opcode.SCATTER | Opcode.SEND:
            return Cost(inputs[0].size_bytes, inputs[0].size_bytes)
        case Opcode.PAUSE:
            return Cost(instruction.arguments[0])
        case Opcode.LOAD:
            near = program.buffers[inputs[0].buffer].level == instruction.queue.level
            control = system.control
            return Cost(control.local_signal_cycles if near else control.remote_signal_cycles)
    return Cost()


def _in_own_tile(operand: Operand, program: Program, system: System) -> bool:
    in_tile = program.buffers[operand.buffer].level == Level.TILE
    return in_tile and same(operand.unit, Level.TILE.own_unit(system.chip))


def _tensor_cost(
    instruction: Instruction, rows: Int, columns: Int, depth: Int, taps: Int, system: System
) -> Cost:
    """Whole blocks are paid for, at the rate of the wider operand or of the slowest port."""
    unit = system.tensor
    left, right = (operand.format for operand in instruction.inputs)
    wider = max(left, right, key=lambda each: each.element_bits).tensor_class or "bf16"
    block_depth: int = getattr(unit, f"depth_{wider}")
    blocks = ceil_div(rows, unit.rows) * ceil_div(columns, unit.columns)
    cycles = blocks * taps * ceil_div(depth, block_depth)
    left_bytes, right_bytes = (
        cycles * (side * block_depth * operand.element_bits // _BITS_PER_BYTE)
        for side, operand in ((unit.rows, left), (unit.columns, right))
    )
    out_bytes = blocks * unit.rows * unit.columns * instruction.outputs[0].format.group_bytes
    old_bytes = out_bytes * (instruction.arguments[0] != 0)
    for size_bytes, rate in (
        (left_bytes, unit.input_bandwidth_bytes_per_cycle),
        (right_bytes, unit.input_bandwidth_bytes_per_cycle),
        (out_bytes, unit.output_bandwidth_bytes_per_cycle),
        (old_bytes, unit.accumulate_bandwidth_bytes_per_cycle),
    ):
        cycles = maximum(cycles, ceil_div(size_bytes, rate))
    return Cost(
        unit.startup_cycles + cycles,
        left_bytes + right_bytes + out_bytes + old_bytes,
        Meter[f"{wider.upper()}_MACS"],
        rows * columns * depth * taps,
    )
