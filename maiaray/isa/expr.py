"""Integer expressions that control processors evaluate: addresses, sizes, peers and loop counts.

Expressions are interned, so equal ones are the same object, and each knows bounds on its value.
Sums are kept in a normal form, which lets `(start + size) - start` come back as `size`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from functools import lru_cache
from typing import Any, NamedTuple, TypeAlias, overload
from weakref import WeakValueDictionary

from maiaray.errors import ProgramError

UNBOUNDED = 1 << 62
VOLATILE = 1 << 20
"""The depth of a register that may change between any two instructions."""


class Op(IntEnum):
    VARIABLE = 0
    SUM = 1
    MULTIPLY = 2
    DIVIDE = 3
    MODULO = 4
    MINIMUM = 5
    MAXIMUM = 6
    LESS = 7
    EQUAL = 8
    REGISTER_AT = 9


class Variable(NamedTuple):
    """A control processor's register."""

    register: int
    low: int
    high: int
    level: int
    """The coarsest level of unit that knows the value: a cluster has no tile index."""
    depth: int
    """The loop depth at which the value changes."""
    owner: int = 0
    """Tells one kernel's registers from another's; 0 where no user can mix them up."""


def _with_integers(method: Callable[[Expr, Int], Int]) -> Callable[[Expr, Int], Int]:
    """Leave other operands, such as a vector program's values, to their own operators."""

    def checked(self: Expr, other: Int) -> Int:
        if type(other) is int or isinstance(other, Expr):
            return method(self, other)
        if hasattr(other, "__index__"):
            return method(self, integer(other))
        return NotImplemented  # type: ignore[no-any-return]

    return checked


class Expr:
    """An integer known only when the program runs. Use it like an `int`."""

    __slots__ = ("__weakref__", "args", "fingerprint", "high", "low", "op", "variables")

    op: Op
    args: tuple[Any, ...]
    """For a sum: the constant, then coefficient and term in turn."""
    low: int
    high: int
    variables: frozenset[Variable]
    fingerprint: int

    @_with_integers
    def __add__(self, other: Int) -> Int:
        return _combine(self, other, 1)

    __radd__ = __add__

    @_with_integers
    def __sub__(self, other: Int) -> Int:
        return _combine(self, other, -1)

    @_with_integers
    def __rsub__(self, other: Int) -> Int:
        return _combine(other, self, -1)

    def __neg__(self) -> Int:
        return _combine(0, self, -1)

    @_with_integers
    def __mul__(self, other: Int) -> Int:
        if not isinstance(other, Expr):
            return _combine(0, self, other)
        for scaled, rest in ((self, other), (other, self)):
            # Constants move outwards, so that 4*a times b is a times 4*b.
            if scaled.op == Op.SUM and len(scaled.args) == 3 and scaled.args[0] == 0:
                return _combine(0, scaled.args[2] * rest, scaled.args[1])
        corners = [a * b for a in (self.low, self.high) for b in (other.low, other.high)]
        return _node(Op.MULTIPLY, _ordered(self, other), min(corners), max(corners))

    __rmul__ = __mul__

    @_with_integers
    def __floordiv__(self, other: Int) -> Int:
        return _divide(self, other)

    @_with_integers
    def __rfloordiv__(self, other: Int) -> Int:
        return _divide(other, self)

    @_with_integers
    def __mod__(self, other: Int) -> Int:
        return _modulo(self, other)

    @_with_integers
    def __rmod__(self, other: Int) -> Int:
        return _modulo(other, self)

    @_with_integers
    def __lt__(self, other: Int) -> Int:
        return _less(self, other)

    @_with_integers
    def __gt__(self, other: Int) -> Int:
        return _less(other, self)

    @_with_integers
    def __le__(self, other: Int) -> Int:
        return _less(self, other + 1)

    @_with_integers
    def __ge__(self, other: Int) -> Int:
        return _less(other, self + 1)

    @_with_integers
    def __and__(self, other: Int) -> Int:
        return minimum(*_conditions(self, other))

    @_with_integers
    def __or__(self, other: Int) -> Int:
        return maximum(*_conditions(self, other))

    @_with_integers
    def __xor__(self, other: Int) -> Int:
        if isinstance(other, Expr) or other < 0:
            raise ProgramError("^ takes one run-time integer and one fixed number from 0.")
        bits = (1 << bit for bit in range(other.bit_length()) if other >> bit & 1)
        return self + sum(bit * (1 - 2 * (self // bit % 2)) for bit in bits)

    __rand__, __ror__, __rxor__ = __and__, __or__, __xor__

    def __eq__(self, other: Any) -> Any:
        if not isinstance(other, Expr) and not hasattr(other, "__index__"):
            return NotImplemented
        gap = self - other
        if low(gap) > 0 or high(gap) < 0:
            return 0
        return _node(Op.EQUAL, (gap, 0), 0, 1) if isinstance(gap, Expr) else 1

    def __ne__(self, other: Any) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else 1 - equal

    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise ProgramError(
            "This value is known only when the kernel runs, so Python cannot branch on it. "
            "Use `with kernel.when(condition):`, minimum() or maximum(), and combine conditions "
            "with & and |."
        )

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return _node, (self.op, self.args, self.low, self.high)

    def __repr__(self) -> str:
        return f"r{self.args[0].register}" if self.op == Op.VARIABLE else self.spelled(repr)

    def spelled(self, spell: Callable[[Int], str]) -> str:
        """The operation as text, with `spell` for its operands."""
        if self.op != Op.SUM:
            return _SPELLINGS[self.op].format(*map(spell, self.args))
        constant, terms = linear_form(self)
        parts = [
            {1: "", -1: "-"}.get(by, f"{by}*") + spell(term)
            for term, by in sorted(terms.items(), key=lambda item: item[1] < 0)
        ]
        return f"({' + '.join(parts + [str(constant)] * bool(constant))})".replace("+ -", "- ")


Int: TypeAlias = int | Expr

_SPELLINGS = {
    Op.MULTIPLY: "{}*{}",
    Op.DIVIDE: "({} // {})",
    Op.MODULO: "({} % {})",
    Op.MINIMUM: "min({}, {})",
    Op.MAXIMUM: "max({}, {})",
    Op.LESS: "({} < {})",
    Op.EQUAL: "({} == {})",
    Op.REGISTER_AT: "r[{} + {}]",
}
_FUNCTIONS: dict[Op, Callable[[Any, Any], Any]] = {
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: operator.floordiv,
    Op.MODULO: operator.mod,
    Op.LESS: operator.lt,
    Op.EQUAL: operator.eq,
}
_interned: WeakValueDictionary[tuple[object, ...], Expr] = WeakValueDictionary()


def integer(value: Any) -> Int:
    """`value` as an int or expression, refusing floats and the like."""
    if isinstance(value, Expr):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise ProgramError(f"Expected a whole number, not {value!r}.") from None


def variable(
    register: int, low: int, high: int, level: int = 0, depth: int = 0, owner: int = 0
) -> Int:
    return _node(Op.VARIABLE, (Variable(register, low, high, int(level), depth, owner),), low, high)


def register_at(first: int, index: Int) -> Int:
    """One of a run of volatile registers."""
    if not isinstance(index, Expr):
        return variable(first + index, 0, UNBOUNDED, depth=VOLATILE)
    return _node(Op.REGISTER_AT, (first, index), 0, UNBOUNDED)


def low(value: Int) -> int:
    """A number that `value` never falls below."""
    return value.low if isinstance(value, Expr) else value


def high(value: Int) -> int:
    """A number that `value` never exceeds."""
    return value.high if isinstance(value, Expr) else value


def variables(value: Int) -> frozenset[Variable]:
    return value.variables if isinstance(value, Expr) else frozenset()


def same(a: Int, b: Int) -> bool:
    """Whether two values are equal in every run."""
    return a is b or (not isinstance(a, Expr) and not isinstance(b, Expr) and a == b)


def minimum(a: Int, b: Int) -> Int:
    gap = a - b
    if high(gap) <= 0 or low(gap) >= 0:
        return a if high(gap) <= 0 else b
    return _node(Op.MINIMUM, _ordered(a, b), min(low(a), low(b)), min(high(a), high(b)))


def maximum(a: Int, b: Int) -> Int:
    gap = a - b
    if high(gap) <= 0 or low(gap) >= 0:
        return b if high(gap) <= 0 else a
    return _node(Op.MAXIMUM, _ordered(a, b), max(low(a), low(b)), max(high(a), high(b)))


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Int, b: Int) -> Int: ...
def ceil_div(a: Int, b: Int) -> Int:
    return (a + b - 1) // b


@overload
def round_up(a: int, multiple: int) -> int: ...
@overload
def round_up(a: Int, multiple: Int) -> Int: ...
def round_up(a: Int, multiple: Int) -> Int:
    return ceil_div(a, multiple) * multiple


def product(factors: Iterable[Int]) -> Int:
    result: Int = 1
    for factor in factors:
        result = result * factor
    return result


def linear_form(value: Int) -> tuple[int, dict[Expr, int]]:
    """`value` as a constant and a coefficient for each term."""
    if not isinstance(value, Expr):
        return value, {}
    if value.op != Op.SUM:
        return 0, {value: 1}
    return value.args[0], dict(zip(value.args[2::2], value.args[1::2], strict=True))


def evaluate(
    value: Int,
    registers: Mapping[int, Any],
    least: Callable[[Any, Any], Any] = minimum,
    most: Callable[[Any, Any], Any] = maximum,
) -> Any:
    """`registers` may hold numbers, other expressions, or arrays if `least` and `most` suit."""
    if not isinstance(value, Expr):
        return value
    if value.op == Op.VARIABLE:
        return registers[value.args[0].register]
    if value.op == Op.SUM:
        constant, terms = linear_form(value)
        return sum((by * evaluate(t, registers, least, most) for t, by in terms.items()), constant)
    a, b = (evaluate(arg, registers, least, most) for arg in value.args)
    if value.op in (Op.MINIMUM, Op.MAXIMUM):
        return (least if value.op == Op.MINIMUM else most)(a, b)
    return registers[a + b] if value.op == Op.REGISTER_AT else _FUNCTIONS[value.op](a, b) + 0


def _conditions(a: Int, b: Int) -> tuple[Int, Int]:
    if min(low(a), low(b)) < 0 or max(high(a), high(b)) > 1:
        raise ProgramError("& and | combine conditions, each in brackets, as in (i > 0) & (i < 9).")
    return a, b


def _fingerprint(value: Any) -> int:
    if isinstance(value, Variable):
        # Terms are ordered by this, so a program must not depend on the kernels before it.
        return hash(value._replace(owner=0))
    return value.fingerprint if isinstance(value, Expr) else hash(value)


def _ordered(a: Int, b: Int) -> tuple[Int, Int]:
    return (a, b) if _fingerprint(a) <= _fingerprint(b) else (b, a)


def _node(op: Op, args: tuple[Any, ...], least: int, most: int) -> Int:
    if least == most:
        return least
    key = (op, *[(id(arg),) if isinstance(arg, Expr) else arg for arg in args])
    node = _interned.get(key)
    if node is None:
        node = Expr()
        node.op, node.args, node.low, node.high = op, args, least, most
        node.fingerprint = hash((int(op), *map(_fingerprint, args)))
        node.variables = (
            frozenset(args) if op == Op.VARIABLE else frozenset().union(*map(variables, args))
        )
        # Only now, so that another thread never finds it half made.
        node = _interned.setdefault(key, node)
    return node


def _sum(constant: int, terms: dict[Expr, int]) -> Int:
    args: list[Int] = [constant]
    least = most = constant
    for term in sorted(terms, key=_fingerprint):
        if by := terms[term]:
            args += (by, term)
            least += by * (term.low if by > 0 else term.high)
            most += by * (term.high if by > 0 else term.low)
    if len(args) == 3 and constant == 0 and args[1] == 1:
        return args[2]
    return _node(Op.SUM, tuple(args), least, most)


@lru_cache(1 << 13, typed=True)
def _combine(a: Int, b: Int, by: int) -> Int:
    """a + by * b"""
    constant, terms = linear_form(a)
    other_constant, other_terms = linear_form(b)
    for term, coefficient in other_terms.items():
        terms[term] = terms.get(term, 0) + by * coefficient
    return _sum(constant + by * other_constant, terms)


def _divide(a: Int, b: Int) -> Int:
    if not isinstance(b, Expr) and b > 0:
        constant, terms = linear_form(a)
        if all(by % b == 0 for by in terms.values()):
            return _sum(constant // b, {term: by // b for term, by in terms.items()})
    if low(b) <= 0:
        reach = max(abs(low(a)), abs(high(a)), 1)
        return _node(Op.DIVIDE, (a, b), 0 if min(low(a), low(b)) >= 0 else -reach, reach)
    corners = [x // y for x in (low(a), high(a)) for y in (low(b), high(b))]
    return _node(Op.DIVIDE, (a, b), min(corners), max(corners))


def _modulo(a: Int, b: Int) -> Int:
    if low(a) >= 0 and high(a) < low(b):
        return a
    if not isinstance(b, Expr) and b > 0:
        constant, terms = linear_form(a)
        if all(by % b == 0 for by in terms.values()):
            return constant % b
    if low(b) <= 0:
        return _node(Op.MODULO, (a, b), low(b), max(high(b), 1))
    return _node(Op.MODULO, (a, b), 0, high(b) - 1)


def _less(a: Int, b: Int) -> Int:
    gap = a - b
    if high(gap) < 0 or low(gap) >= 0:
        return int(high(gap) < 0)
    return _node(Op.LESS, (gap, 0), 0, 1)
