"""How the expressions in a loop's body change from period to period, and their bounds.

In period k the loop's index is `first + turns * k` plus up to `turns`. Every other register ranges
freely within its bounds, so what is shown holds for every unit and every turn of the inner loops.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maiaray.emulator.isa.expr import Expr, Int, Op, evaluate, high, linear_form
from maiaray.emulator.isa.program import Instruction

_LIMIT, _MOST_LISTED, _INT32_BYTES = 1 << 63, 1 << 12, 4


class UnprovedError(Exception):
    """A later period could fail where this one did not."""


class Growth(NamedTuple):
    """With a `step`, the bounds are those of period 0, and each period adds it.

    Without, nothing is known but the bounds over all the periods.
    """

    low: int
    high: int
    step: int | None = 0

    @property
    def is_fixed(self) -> bool:
        return self.step == 0 and self.low == self.high


class Scope(NamedTuple):
    """What a loop's body reads."""

    loop: int
    first: int
    turns: int
    lows: Sequence[int]
    highs: Sequence[int]
    """Of the registers that are set outside the loop."""
    counts: Mapping[int, Int]
    loads: Mapping[int, Instruction]
    """Both by the registers that are set inside it."""
    rings: frozenset[int]
    tables: Callable[[Instruction], Any]
    """What a load reads from: a row for each chip."""


class Periods:
    """Period 0 and so many more."""

    def __init__(self, scope: Scope, count: int) -> None:
        self._scope, self._count = scope, count
        self._known: dict[Expr, Growth] = {}

    def of(self, value: Int) -> Growth:
        if not isinstance(value, Expr):
            return Growth(value, value)
        if value not in self._known:
            found = self._work_out(value)
            least, most = self.bounds(found)
            if max(-least, most) >= _LIMIT:
                raise UnprovedError
            self._known[value] = Growth(least, most) if least == most else found
        return self._known[value]

    def bounds(self, growth: Growth) -> tuple[int, int]:
        """Over all the periods."""
        total = (growth.step or 0) * self._count
        return growth.low + min(total, 0), growth.high + max(total, 0)

    def loaded(self, load: Instruction) -> Growth:
        least, most = map(high, load.arguments[2:])
        element = load.inputs[0]
        offset = self.of(element.offset_bytes)
        if offset.step == 0 and self.of(element.unit).step == 0:
            return Growth(least, most)
        table, (first, last) = self._scope.tables(load), self.bounds(offset)
        constant, terms = linear_form(element.offset_bytes)
        stride = math.gcd(*terms.values())
        if table is None or stride % _INT32_BYTES or constant % _INT32_BYTES or not stride:
            raise UnprovedError
        first = max(first, 0) + (constant - max(first, 0)) % stride
        read = table[:, first // _INT32_BYTES : last // _INT32_BYTES + 1 : stride // _INT32_BYTES]
        apart = abs(offset.step or stride) // stride
        if not read.size or (read[:, apart:] != read[:, :-apart]).any():
            raise UnprovedError
        return Growth(max(int(read.min()), least), min(int(read.max()), most))

    def _work_out(self, value: Expr) -> Growth:
        if value.op == Op.VARIABLE:
            return self._register(value)
        if value.op == Op.REGISTER_AT:
            return Growth(value.low, value.high, None)
        if value.op == Op.SUM:
            found = self._sum(value)
        else:
            found = _RULES[value.op](self, value, *map(self.of, value.args))
        return self._listed(value) or found if found.step is None else found

    def _register(self, value: Expr) -> Growth:
        scope, register = self._scope, value.args[0].register
        if register == scope.loop:
            return Growth(scope.first, scope.first + scope.turns, scope.turns)
        if register in scope.rings:
            return Growth(value.low, value.high, None)
        if register in scope.counts:
            return Growth(0, max(self.bounds(self.of(scope.counts[register]))[1] - 1, 0))
        if register in scope.loads:
            return self.loaded(scope.loads[register])
        return Growth(scope.lows[register], scope.highs[register])

    def _sum(self, value: Expr) -> Growth:
        constant, terms = linear_form(value)
        parts = [_scaled(self.of(term), by) for term, by in terms.items()]
        steps = [each.step for each in parts if each.step is not None]
        is_linear = len(steps) == len(parts)
        lows, highs = zip(*(each[:2] if is_linear else self.bounds(each) for each in parts))  # noqa: B905
        return Growth(
            constant + sum(lows), constant + sum(highs), sum(steps) if is_linear else None
        )

    def _listed(self, value: Expr) -> Growth | None:
        """A pattern in the index alone, such as every sixth layer, shows in its values."""
        scope = self._scope
        length = scope.turns * (self._count + 1) + 1
        if length > _MOST_LISTED or any(each.register != scope.loop for each in value.variables):
            return None
        indices = np.arange(scope.first, scope.first + length)
        values = evaluate(value, {scope.loop: indices}, np.minimum, np.maximum)
        steps, own = values[scope.turns :] - values[: -scope.turns], values[: scope.turns + 1]
        if (steps == steps[0]).all():
            return Growth(int(own.min()), int(own.max()), int(steps[0]))
        return Growth(int(values.min()), int(values.max()), None)

    def _product(self, value: Expr, a: Growth, b: Growth) -> Growth:
        if a.is_fixed or b.is_fixed:
            return _scaled(b, a.low) if a.is_fixed else _scaled(a, b.low)
        corners = [x * y for x in self.bounds(a) for y in self.bounds(b)]
        return Growth(min(corners), max(corners), 0 if a.step == b.step == 0 else None)

    def _quotient(self, value: Expr, a: Growth, b: Growth) -> Growth:
        if not (b.is_fixed and b.low > 0):
            return self._divided_otherwise(value, a, b)
        if a.step is not None and a.step % b.low == 0:
            return Growth(a.low // b.low, a.high // b.low, a.step // b.low)
        least, most = self.bounds(a)
        return Growth(least // b.low, most // b.low, None)

    def _remainder(self, value: Expr, a: Growth, b: Growth) -> Growth:
        if not (b.is_fixed and b.low > 0):
            return self._divided_otherwise(value, a, b)
        first, last = (each // b.low for each in self.bounds(a))
        if first == last:
            return Growth(a.low - first * b.low, a.high - first * b.low, a.step)
        return Growth(0, b.low - 1, 0 if a.step is not None and a.step % b.low == 0 else None)

    def _divided_otherwise(self, value: Expr, a: Growth, b: Growth) -> Growth:
        least, most = self.bounds(b)
        if b.step != 0 and least <= 0 <= most:
            raise UnprovedError
        return Growth(value.low, value.high, 0 if a.step == b.step == 0 else None)

    def _extreme(self, value: Expr, a: Growth, b: Growth) -> Growth:
        pick = min if value.op == Op.MINIMUM else max
        if a.step == b.step:
            return Growth(pick(a.low, b.low), pick(a.high, b.high), a.step)
        # As one expression, so that what the two have in common cancels.
        least, most = self.bounds(self.of(value.args[0] - value.args[1]))
        if most <= 0 or least >= 0:
            return a if (most <= 0) == (pick is min) else b
        (a_low, a_high), (b_low, b_high) = self.bounds(a), self.bounds(b)
        return Growth(pick(a_low, b_low), pick(a_high, b_high), None)

    def _comparison(self, value: Expr, gap: Growth, zero: Growth) -> Growth:
        least, most = self.bounds(gap)
        if value.op == Op.LESS:
            surely, perhaps = most < 0, least < 0
        else:
            surely, perhaps = least == most == 0, least <= 0 <= most
        return Growth(int(surely), int(perhaps), 0 if gap.step == 0 else None)


def _scaled(growth: Growth, by: int) -> Growth:
    least, most = sorted((growth.low * by, growth.high * by))
    return Growth(least, most, None if growth.step is None else growth.step * by)


_RULES = {
    Op.MULTIPLY: Periods._product,
    Op.DIVIDE: Periods._quotient,
    Op.MODULO: Periods._remainder,
    Op.MINIMUM: Periods._extreme,
    Op.MAXIMUM: Periods._extreme,
    Op.LESS: Periods._comparison,
    Op.EQUAL: Periods._comparison,
}
