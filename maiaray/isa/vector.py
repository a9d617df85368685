"""Vector programs: small tables of operations that one instruction runs as a whole."""

from collections.abc import Sequence
from typing import NamedTuple

from maiaray.isa.expr import Int, same

Shape = tuple[Int, ...]

SIMPLE = frozenset(
    {"add", "subtract", "multiply", "negative", "absolute", "maximum", "minimum"}
    | {"less", "less_equal", "equal", "where"}
)
TRANSCENDENTAL = frozenset({"divide", "sqrt", "rsqrt", "exp", "log", "sin", "cos", "tanh"})
REDUCTIONS = frozenset({"sum", "max", "min", "argmax"})


class Step(NamedTuple):
    """One operation. Its result is known by the step's position in the program.

    Beside the sets above there are `load` and `store` (immediate: the operand), `constant`,
    `scalar` (the instruction's argument), `iota` (an axis), `slice` (bounds on the last axis)
    and `concatenate`. Axes count from the end, and reductions keep theirs with length 1.
    """

    code: str
    sources: tuple[int, ...] = ()
    immediates: tuple[float, ...] = ()


VectorProgram = tuple[Step, ...]


def broadcast(shapes: Sequence[Shape]) -> Shape:
    """The joint shape. Only an axis whose length is 1 in every run stretches."""
    result: list[Int] = [1] * max(map(len, shapes))
    for shape in shapes:
        for axis in range(-len(shape), 0):
            if same(result[axis], 1):
                result[axis] = shape[axis]
    return tuple(result)


def step_shape(step: Step, earlier: Sequence[Shape], inputs: Sequence[Shape]) -> Shape:
    """The shape of a step's result, given those of the earlier steps and of the inputs."""
    if step.code == "load":
        return inputs[int(step.immediates[0])]
    if not step.sources:
        return ()
    first = earlier[step.sources[0]]
    if step.code == "iota":
        axis = int(step.immediates[0])
        return (first[axis], *[1] * (-axis - 1))
    if step.code == "slice":
        return (*first[:-1], int(step.immediates[1] - step.immediates[0]))
    if step.code == "concatenate":
        return (*first[:-1], sum(earlier[source][-1] for source in step.sources))
    if step.code in REDUCTIONS:
        kept = list(first)
        kept[int(step.immediates[0])] = 1
        return tuple(kept)
    return broadcast([earlier[source] for source in step.sources])
