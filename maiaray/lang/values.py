"""Records a Python function of values as a vector program."""

from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, TypeAlias

from maiaray.isa import vector
from maiaray.isa.expr import Expr, Int, same
from maiaray.isa.program import Requirement
from maiaray.isa.vector import Shape, Step
from maiaray.lang.draft import fixed, refuse
from maiaray.lang.tensor import require_shape

Number: TypeAlias = "Value | float | Expr"


class Recording:
    def __init__(self, inputs: Sequence[Shape]) -> None:
        self.inputs = inputs
        self.steps: list[Step] = []
        self.shapes: list[Shape] = []
        self.scalars: list[Int] = []
        self.requirements: tuple[Requirement, ...] = ()

    def add(self, code: str, operands: Sequence[Any] = (), *immediates: float) -> "Value":
        step = Step(code, tuple(self._position(each) for each in operands), immediates)
        shape = vector.step_shape(step, self.shapes, self.inputs)
        if code in vector.SIMPLE or code in vector.TRANSCENDENTAL:
            for source in step.sources:
                self.require_stretch(self.shapes[source], shape, f"an operand of `{code}`")
        self.steps.append(step)
        self.shapes.append(shape)
        return Value(self, len(self.steps) - 1)

    def require_stretch(self, shape: Shape, target: Shape, what: str) -> None:
        pairs = zip(reversed(shape), reversed(target), strict=False)
        stretched = [full if same(length, 1) else length for length, full in pairs][::-1]
        padded = (*shape[: -len(target) or None], *target[: -len(shape) or None], *stretched)
        self.requirements += require_shape(padded, target, what)

    def _position(self, operand: Any) -> int:
        if isinstance(operand, Expr):
            self.scalars.append(operand)
            operand = self.add("scalar", (), len(self.scalars) - 1)
        elif isinstance(operand, Real):
            operand = self.add("constant", (), float(operand))
        if not isinstance(operand, Value) or operand._recording is not self:
            refuse(f"a vector program works on its own inputs and on numbers, not on {operand!r}.")
        return operand._position


def _operation(code: str, swapped: bool = False) -> Callable[..., "Value"]:
    def method(self: "Value", *others: Number) -> "Value":
        return self._recording.add(code, (*others, self) if swapped else (self, *others))

    return method


def _reduction(code: str) -> Callable[..., "Value"]:
    def method(self: "Value", axis: int = -1) -> "Value":
        return self._recording.add(code, [self], self._from_end(axis))

    return method


class Value:
    """An array inside a vector program. Axes of length 1 stretch, as in NumPy.

    Comparisons give 1 or 0, and reductions keep their axis with length 1.
    """

    __array_ufunc__ = None
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, recording: Recording, position: int) -> None:
        self._recording = recording
        self._position = position

    @property
    def shape(self) -> Shape:
        return self._recording.shapes[self._position]

    __add__ = __radd__ = _operation("add")
    __sub__, __rsub__ = _operation("subtract"), _operation("subtract", swapped=True)
    __mul__ = __rmul__ = _operation("multiply")
    __truediv__, __rtruediv__ = _operation("divide"), _operation("divide", swapped=True)
    __lt__, __gt__ = _operation("less"), _operation("less", swapped=True)
    __le__, __ge__ = _operation("less_equal"), _operation("less_equal", swapped=True)
    __eq__ = _operation("equal")  # type: ignore[assignment]
    __neg__, __abs__ = _operation("negative"), _operation("absolute")
    maximum, minimum = _operation("maximum"), _operation("minimum")
    sqrt, rsqrt = _operation("sqrt"), _operation("rsqrt")
    exp, log, tanh = _operation("exp"), _operation("log"), _operation("tanh")
    sin, cos = _operation("sin"), _operation("cos")
    sum, max, min = _reduction("sum"), _reduction("max"), _reduction("min")
    argmax = _reduction("argmax")

    def __ne__(self, other: Number) -> "Value":  # type: ignore[override]
        return 1 - (self == other)

    def choose(self, if_true: Number, if_false: Number) -> "Value":
        return self._recording.add("where", (self, if_true, if_false))

    def positions(self, axis: int = -1) -> "Value":
        """0, 1, 2, ... along one of this value's axes."""
        return self._recording.add("iota", [self], self._from_end(axis))

    def columns(self, start: int, stop: int) -> "Value":
        """A slice of the last axis."""
        start, stop, width = fixed(start, "a column"), fixed(stop, "a column"), self.shape[-1]
        if isinstance(width, Expr) or not 0 <= start < stop <= width:
            refuse(f"columns {start} to {stop} are not within a fixed width of {width}.")
        return self._recording.add("slice", [self], start, stop)

    def join(self, *others: "Value") -> "Value":
        """This and `others` side by side along the last axis."""
        for other in others:
            if not isinstance(other, Value):
                refuse(f"only values are joined, not {other!r}.")
            self._recording.requirements += require_shape(
                other.shape[:-1], self.shape[:-1], "the rest of a joined value"
            )
        return self._recording.add("concatenate", (self, *others))

    def __bool__(self) -> bool:  # noqa: PLE0304
        refuse("Python cannot branch on a vector value. Use condition.choose(a, b).")

    def _from_end(self, axis: int) -> int:
        if not -len(self.shape) <= axis < len(self.shape):
            refuse(f"a value of shape {self.shape} has no axis {axis}.")
        return axis % len(self.shape) - len(self.shape)
