"""The cost of a vector program, from its operations. docs/reference/engines.md has the rules."""

from collections import Counter
from collections.abc import Sequence

from maiaray.emulator.isa import vector
from maiaray.emulator.isa.expr import Int, ceil_div, high, minimum, product
from maiaray.emulator.isa.program import Instruction
from maiaray.emulator.isa.vector import Shape, VectorProgram, VectorStep
from maiaray.systems.schema import VectorProcessorSpec

_FREE = vector.VIEWS | {"constant", "scalar", "concatenate"}


def vector_work(
    program: VectorProgram, instruction: Instruction, unit: VectorProcessorSpec
) -> tuple[Int, Int]:
    """Cycles, and the operations of 32-bit lanes that they hold.

    Steps of one size share a term, so the expressions do not grow with the program.
    """
    widths = {8: unit.lanes_int8, 16: unit.lanes_16bit, 32: unit.lanes_32bit}
    lanes = widths[program.precision.element_bits]
    inputs = [operand.shape for operand in instruction.inputs]
    fused = _fused_multiplies(program.steps)
    shapes: list[Shape] = []
    slots: Int = 0
    waiting_cycles = 0
    for position, step in enumerate(program.steps):
        shape = vector.step_shape(step, shapes, inputs, instruction.arguments[1:])
        shapes.append(shape)
        if step.code in _FREE or position in fused:
            continue
        if step.code in vector.REDUCTIONS or step.code in ("cumsum", "top_k"):
            across, levels = _across_lanes(step, shapes[step.sources[0]], shape, lanes)
            slots, waiting_cycles = slots + across, waiting_cycles + levels
        elif step.code == "store":
            slots += _passes(instruction.outputs[step.immediates[0]].shape, lanes)
        elif step.code == "take":
            slots += _passes(shape, lanes) * ceil_div(shapes[step.sources[0]][-1], lanes)
        else:
            each = unit.transcendental_slots if step.code in vector.SLOW else 1
            slots += _passes(shape, lanes) * each
    cycles = unit.startup_cycles + waiting_cycles + ceil_div(slots, unit.slots)
    return cycles, slots * unit.lanes_32bit


def _passes(shape: Shape, lanes: int) -> Int:
    return ceil_div(product(shape), lanes)


def _across_lanes(step: VectorStep, source: Shape, result: Shape, lanes: int) -> tuple[Int, int]:
    """The slots of a step that combines an axis, and the cycles that it waits for its tree."""
    axis = -1 if step.code == "top_k" else step.immediates[0]
    inner = high(product(source[len(source) + axis + 1 :]))
    # How many of the axis's elements lie side by side in the lanes.
    spread = max(min(high(source[axis]), ceil_div(lanes, max(inner, 1))), 1)
    levels, passes = (spread - 1).bit_length(), _passes(source, lanes)
    if step.code == "cumsum":
        return passes * (levels + 1), levels
    partial = list(source)
    partial[axis] = minimum(source[axis], spread)
    reducing = passes + (_passes(tuple(partial), lanes) if levels else 0)
    match step.code:
        case "mean":
            return reducing + _passes(result, lanes), levels
        case "argmax":
            return 2 * reducing, levels
        case "top_k":
            k = step.immediates[0]
            return k * 2 * reducing + (k - 1) * passes, k * levels
    return reducing, levels


def _fused_multiplies(steps: Sequence[VectorStep]) -> set[int]:
    """Each add or subtract takes in one multiply that nothing else uses."""
    uses = Counter(source for step in steps for source in step.sources)
    fused: set[int] = set()
    for step in steps:
        if step.code in ("add", "subtract"):
            alone = [at for at in step.sources if steps[at].code == "multiply" and uses[at] == 1]
            fused.update(alone[:1])
    return fused
