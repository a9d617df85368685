"""What a vector program costs, from the operations in it."""

from maiaray.isa import vector
from maiaray.isa.expr import Int, ceil_div, product
from maiaray.isa.program import Instruction
from maiaray.isa.vector import Shape, VectorProgram
from maiaray.systems.schema import VectorProcessor


def vector_work(
    steps: VectorProgram, instruction: Instruction, unit: VectorProcessor
) -> tuple[Int, Int]:
    """Cycles, and the operations of 32-bit lanes that they hold."""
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
    return unit.startup_cycles + ceil_div(slots, unit.slots), slots * unit.lanes_32bit
