"""Integer expressions that control processors evaluate: addresses, sizes, peers and loop counts.

Expressions are interned, so equal ones are the same object, and each knows bounds on its value.
Sums are kept in a normal form, which lets `(start + size) - start` come back as `size`.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterable, Mapping
from enum import IntEnum
from threading import Lock
from typing import Any, NamedTuple, TypeAlias, overload
from weakref import ref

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


class Expr:
    """An integer known only when the program runs. Use it like an `int`.

    Other operands, such as a vector program's values, are left to their own operators.
    """

    def __init__(self, op: Op, args: tuple[Any, ...], least: int, most: int) -> None:
        self.op = op
        # For a sum: the constant, then coefficient and term in turn, in order of fingerprint.
        self.args = args
        self.low = least
        self.high = most
        self.variables: frozenset[Variable] = (
            frozenset(args) if op is _VARIABLE else variables(args)
        )
        self._fingerprint = hash(tuple([op] + [_fingerprint(each) for each in args]))
        # Stands for this in the keys of others, where `==` has to give a truth.
        self._identity = (id(self),)
        self._hash = hash(self._identity)

    def __add__(self, other: Int) -> Int:
        return _combine(self, integer(other), 1) if _is_whole(other) else NotImplemented

    def __radd__(self, other: Int) -> Int:
        return _combine(self, integer(other), 1) if _is_whole(other) else NotImplemented

    def __sub__(self, other: Int) -> Int:
        return _combine(self, integer(other), -1) if _is_whole(other) else NotImplemented

    def __rsub__(self, other: Int) -> Int:
        return _combine(integer(other), self, -1) if _is_whole(other) else NotImplemented

    def __neg__(self) -> Int:
        return _combine(0, self, -1)

    def __mul__(self, other: Int) -> Int:
        return _multiply(self, integer(other)) if _is_whole(other) else NotImplemented

    def __rmul__(self, other: Int) -> Int:
        return _multiply(self, integer(other)) if _is_whole(other) else NotImplemented

    def __floordiv__(self, other: Int) -> Int:
        return _divide(self, integer(other)) if _is_whole(other) else NotImplemented

    def __rfloordiv__(self, other: Int) -> Int:
        return _divide(integer(other), self) if _is_whole(other) else NotImplemented

    def __mod__(self, other: Int) -> Int:
        return _modulo(self, integer(other)) if _is_whole(other) else NotImplemented

    def __rmod__(self, other: Int) -> Int:
        return _modulo(integer(other), self) if _is_whole(other) else NotImplemented

    def __lt__(self, other: Int) -> Int:
        return _less(self, integer(other), 0) if _is_whole(other) else NotImplemented

    def __gt__(self, other: Int) -> Int:
        return _less(integer(other), self, 0) if _is_whole(other) else NotImplemented

    def __le__(self, other: Int) -> Int:
        return _less(self, integer(other), 1) if _is_whole(other) else NotImplemented

    def __ge__(self, other: Int) -> Int:
        return _less(integer(other), self, 1) if _is_whole(other) else NotImplemented

    def __eq__(self, other: Any) -> Any:
        return _equal(self, integer(other)) if _is_whole(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return 1 - _equal(self, integer(other)) if _is_whole(other) else NotImplemented

    def __and__(self, other: Int) -> Int:
        return minimum(_condition(self), _condition(other)) if _is_whole(other) else NotImplemented

    def __rand__(self, other: Int) -> Int:
        return self & other if _is_whole(other) else NotImplemented

    def __or__(self, other: Int) -> Int:
        return maximum(_condition(self), _condition(other)) if _is_whole(other) else NotImplemented

    def __ror__(self, other: Int) -> Int:
        return self | other if _is_whole(other) else NotImplemented

    def __xor__(self, other: Int) -> Int:
        return _flipped(self, integer(other)) if _is_whole(other) else NotImplemented

    def __rxor__(self, other: Int) -> Int:
        return self ^ other if _is_whole(other) else NotImplemented

    def __hash__(self) -> int:
        return self._hash

    def __bool__(self) -> bool:
        raise ProgramError(
            "This value is known only when the kernel runs, so Python cannot branch on it. "
            "Use `with kernel.when(condition):`, minimum() or maximum(), and combine conditions "
            "with & and |."
        )

    def __reduce__(self) -> tuple[object, tuple[object, ...]]:
        return _node, (self.op, self.args, self.low, self.high)

    def __repr__(self) -> str:
        return f"r{self.args[0].register}" if self.op is _VARIABLE else self.spelled(repr)

    def spelled(self, spell: Callable[[Int], str]) -> str:
        """The operation as text, with `spell` for its operands."""
        if self.op is not _SUM:
            return _SPELLINGS[self.op].format(*map(spell, self.args))
        constant, terms = linear_form(self)
        parts = [
            {1: "", -1: "-"}.get(by, f"{by}*") + spell(term)
            for term, by in sorted(terms.items(), key=lambda item: item[1] < 0)
        ]
        return f"({' + '.join(parts + [str(constant)] * bool(constant))})".replace("+ -", "- ")


Int: TypeAlias = int | Expr

_VARIABLE, _SUM = Op.VARIABLE, Op.SUM
_NO_VARIABLES: frozenset[Variable] = frozenset()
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


class _Interned:
    """The expressions that are alive. WeakValueDictionary would cost more than making them."""

    def __init__(self) -> None:
        self._references: dict[tuple[object, ...], ref[Expr]] = {}
        self._room = _LEAST_ROOM
        self._lock = Lock()

    def find(self, key: tuple[object, ...]) -> Expr | None:
        reference = self._references.get(key)
        return None if reference is None else reference()

    def add(self, key: tuple[object, ...], node: Expr) -> Expr:
        """`node`, or the equal one that another thread has just added."""
        with self._lock:
            if (earlier := self.find(key)) is not None:
                return earlier
            if len(self._references) >= self._room:
                entries = self._references.items()
                self._references = {known: each for known, each in entries if each() is not None}
                self._room = max(2 * len(self._references), _LEAST_ROOM)
            self._references[key] = ref(node)
        return node


_LEAST_ROOM = 1 << 14
_interned = _Interned()


def integer(value: Any) -> Int:
    """`value` as an int or expression, refusing floats and the like."""
    if type(value) is int or isinstance(value, Expr):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise ProgramError(f"Expected a whole number, not {value!r}.") from None


def variable(
    register: int, low: int, high: int, level: int = 0, depth: int = 0, owner: int = 0
) -> Int:
    return _node(_VARIABLE, (Variable(register, low, high, int(level), depth, owner),), low, high)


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


def variables(value: object) -> frozenset[Variable]:
    """Those in a value, or anywhere in nested tuples of values such as an instruction."""
    if isinstance(value, Expr):
        return value.variables
    found = _NO_VARIABLES
    if isinstance(value, tuple):
        for each in value:
            more = variables(each)
            if more and more is not found and not more <= found:
                found = more if found <= more else found | more
    return found


def same(a: Int, b: Int) -> bool:
    """Whether two values are equal in every run."""
    return a is b or (not isinstance(a, Expr) and not isinstance(b, Expr) and a == b)


def minimum(a: Int, b: Int) -> Int:
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return a if a <= b else b
    a, b = integer(a), integer(b)
    least, most = _bounds(_merged(a, b, -1))
    if most <= 0 or least >= 0:
        return a if most <= 0 else b
    return _node(Op.MINIMUM, _ordered(a, b), min(low(a), low(b)), min(high(a), high(b)))


def maximum(a: Int, b: Int) -> Int:
    if not isinstance(a, Expr) and not isinstance(b, Expr):
        return b if a <= b else a
    a, b = integer(a), integer(b)
    least, most = _bounds(_merged(a, b, -1))
    if most <= 0 or least >= 0:
        return b if most <= 0 else a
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
    parts = _parts(value)
    return parts[0], {parts[at + 1]: parts[at] for at in range(1, len(parts), 2)}


def evaluate(
    value: Int,
    registers: Mapping[int, Any],
    least: Callable[[Any, Any], Any] = minimum,
    most: Callable[[Any, Any], Any] = maximum,
) -> Any:
    """`registers` may hold numbers, other expressions, or arrays if `least` and `most` suit."""
    if not isinstance(value, Expr):
        return value
    args = value.args
    if value.op is _VARIABLE:
        return registers[args[0].register]
    if value.op is _SUM:
        total = args[0]
        for at in range(1, len(args), 2):
            total = total + args[at] * evaluate(args[at + 1], registers, least, most)
        return total
    a, b = evaluate(args[0], registers, least, most), evaluate(args[1], registers, least, most)
    if value.op in (Op.MINIMUM, Op.MAXIMUM):
        return (least if value.op == Op.MINIMUM else most)(a, b)
    return registers[a + b] if value.op == Op.REGISTER_AT else _FUNCTIONS[value.op](a, b) + 0


def _is_whole(value: object) -> bool:
    return type(value) is int or isinstance(value, Expr) or hasattr(value, "__index__")


def _condition(value: Int) -> Int:
    value = integer(value)
    if low(value) < 0 or high(value) > 1:
        raise ProgramError("& and | combine conditions, each in brackets, as in (i > 0) & (i < 9).")
    return value


def _fingerprint(value: Any) -> int:
    if isinstance(value, Expr):
        node = value
        return node._fingerprint
    # Terms are ordered by this, so a program must not depend on the kernels before it.
    return hash((*value[:5], 0) if isinstance(value, tuple) else value)


def _ordered(a: Int, b: Int) -> tuple[Int, Int]:
    return (a, b) if _fingerprint(a) <= _fingerprint(b) else (b, a)


def _node(op: Op, args: tuple[Any, ...], least: int, most: int) -> Int:
    if least == most:
        return least
    words: list[object] = [op]
    for each in args:
        if isinstance(each, Expr):
            operand = each
            words.append(operand._identity)
        else:
            words.append(each)
    key = tuple(words)
    node = _interned.find(key)
    return _interned.add(key, Expr(op, args, least, most)) if node is None else node


def _parts(value: Int) -> list[Any]:
    """Any value as the arguments of a sum."""
    if not isinstance(value, Expr):
        return [value]
    node = value
    return list(node.args) if node.op is _SUM else [0, 1, node]


def _merged(a: Int, b: Int, by: int) -> list[Any]:
    """The parts of a + by * b."""
    parts, others = _parts(a), _parts(b)
    parts[0] += by * others[0]
    first = 1
    for other in range(1, len(others), 2):
        term, coefficient = others[other + 1], by * others[other]
        while first < len(parts) and _fingerprint(parts[first + 1]) < _fingerprint(term):
            first += 2
        # Different terms may share a fingerprint.
        at = first
        while (
            at < len(parts)
            and parts[at + 1] is not term
            and _fingerprint(parts[at + 1]) == _fingerprint(term)
        ):
            at += 2
        if at == len(parts) or parts[at + 1] is not term:
            parts.insert(at, term)
            parts.insert(at, 0)
        parts[at] += coefficient
        if not parts[at]:
            del parts[at : at + 2]
    return parts


def _bounds(parts: list[Any]) -> tuple[int, int]:
    least = most = parts[0]
    for at in range(1, len(parts), 2):
        by, term = parts[at], parts[at + 1]
        least += by * (term.low if by > 0 else term.high)
        most += by * (term.high if by > 0 else term.low)
    return least, most


def _sum(parts: list[Any]) -> Int:
    if len(parts) == 3 and parts[0] == 0 and parts[1] == 1:
        term: Expr = parts[2]
        return term
    least, most = _bounds(parts)
    return _node(_SUM, tuple(parts), least, most)


def _combine(a: Int, b: Int, by: int) -> Int:
    """a + by * b"""
    return a if type(b) is int and b == 0 else _sum(_merged(a, b, by))


def _is_scaled(value: Expr) -> bool:
    return value.op is _SUM and len(value.args) == 3 and value.args[0] == 0


def _multiply(a: Expr, b: Int) -> Int:
    if not isinstance(b, Expr):
        return a if b == 1 else _combine(0, a, b)
    # Constants move outwards, so that 4*a times b is a times 4*b.
    if _is_scaled(a):
        return _combine(0, _multiply(a.args[2], b), a.args[1])
    if _is_scaled(b):
        return _combine(0, _multiply(b.args[2], a), b.args[1])
    corners = (a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high)
    return _node(Op.MULTIPLY, _ordered(a, b), min(corners), max(corners))


def _exact_quotient(a: Int, b: Int) -> list[Any] | None:
    """The parts of a // b, if `b` is fixed and divides every coefficient."""
    if isinstance(b, Expr) or b <= 0:
        return None
    parts = _parts(a)
    parts[0] //= b
    for at in range(1, len(parts), 2):
        if parts[at] % b:
            return None
        parts[at] //= b
    return parts


def _divide(a: Int, b: Int) -> Int:
    if type(b) is int and b == 1:
        return a
    if (parts := _exact_quotient(a, b)) is not None:
        return _sum(parts)
    if low(b) <= 0:
        reach = max(abs(low(a)), abs(high(a)), 1)
        return _node(Op.DIVIDE, (a, b), 0 if min(low(a), low(b)) >= 0 else -reach, reach)
    corners = (low(a) // low(b), low(a) // high(b), high(a) // low(b), high(a) // high(b))
    return _node(Op.DIVIDE, (a, b), min(corners), max(corners))


def _modulo(a: Int, b: Int) -> Int:
    if low(a) >= 0 and high(a) < low(b):
        return a
    if _exact_quotient(a, b) is not None:
        constant: int = _parts(a)[0]
        return constant % b
    if low(b) <= 0:
        return _node(Op.MODULO, (a, b), low(b), max(high(b), 1))
    return _node(Op.MODULO, (a, b), 0, high(b) - 1)


def _less(a: Int, b: Int, margin: int) -> Int:
    """a < b + margin"""
    gap = _merged(a, b, -1)
    gap[0] -= margin
    least, most = _bounds(gap)
    if most < 0 or least >= 0:
        return 1 if most < 0 else 0
    return _node(Op.LESS, (_sum(gap), 0), 0, 1)


def _equal(a: Int, b: Int) -> Int:
    gap = _merged(a, b, -1)
    least, most = _bounds(gap)
    if least > 0 or most < 0:
        return 0
    return 1 if least == most else _node(Op.EQUAL, (_sum(gap), 0), 0, 1)


def _flipped(value: Expr, mask: Int) -> Int:
    if isinstance(mask, Expr) or mask < 0:
        raise ProgramError("^ takes one run-time integer and one fixed number from 0.")
    change: Int = 0
    bit = 1
    while bit <= mask:
        if mask & bit:
            change += bit * (1 - 2 * (value // bit % 2))
        bit *= 2
    return value + change
