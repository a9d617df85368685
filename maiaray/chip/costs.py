"""How much work an instruction is, from the same operands that its values come from."""

from maiaray.isa import vector
from maiaray.isa.expr import Int, ceil_div, high, product
from maiaray.isa.program import Instruction, Level, Opcode, Program
from maiaray.isa.vector import Shape, VectorProgram
from maiaray.systems.schema import System


def work(instruction: Instruction, program: Program, system: System) -> Int:
    """Cycles for the tensor unit, vector processor and control processor; bytes for the rest."""
    inputs, outputs = instruction.inputs, instruction.outputs
    match instruction.opcode:
        case Opcode.MULTIPLY:
            unit = system.tensor
            rows, columns = outputs[0].shape
            blocks = ceil_div(rows, unit.rows) * ceil_div(columns, unit.columns)
            return unit.startup_cycles + blocks * ceil_div(inputs[0].shape[1], unit.depth_bf16)
        case Opcode.VECTOR:
            steps = program.vector_programs[high(instruction.arguments[0])]
            return _vector_cycles(steps, instruction, system)
        case Opcode.COPY:
            # A tile converts formats at its own end, so the other end's bytes are what travels.
            leaves_tile = program.buffers[inputs[0].buffer].level == Level.TILE
            return (outputs if leaves_tile else inputs)[0].size_bytes
        case Opcode.GATHER | Opcode.RECEIVE:
            return outputs[0].size_bytes
        case Opcode.SEND:
            return inputs[0].size_bytes
        case Opcode.LOAD:
            near = program.buffers[inputs[0].buffer].level == instruction.queue.level
            return (
                system.control.local_signal_cycles if near else system.control.remote_signal_cycles
            )
    return 0


def _vector_cycles(steps: VectorProgram, instruction: Instruction, system: System) -> Int:
    unit = system.vector
    inputs = [operand.shape for operand in instruction.inputs]
    shapes: list[Shape] = []
    slots: Int = 0
    for step in steps:
        shape = vector.step_shape(step, shapes, inputs)
        shapes.append(shape)
        if step.code in ("constant", "scalar", "slice", "concatenate"):
            continue
        if step.code == "store":
            shape = instruction.outputs[int(step.immediates[0])].shape
        elif step.code in vector.REDUCTIONS:
            shape = shapes[step.sources[0]]
        passes = ceil_div(product(shape), unit.lanes_32bit)
        slots += passes * (unit.transcendental_slots if step.code in vector.TRANSCENDENTAL else 1)
    return unit.startup_cycles + ceil_div(slots, unit.slots)
