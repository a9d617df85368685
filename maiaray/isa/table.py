"""Expressions flattened to rows of integers, the form that control processors read."""

from maiaray.isa.expr import VOLATILE, Expr, Int, Op, linear_form

CONSTANT = -1
"""The row code of a negative constant. Other rows carry an `Op`."""


class ExpressionTable:
    """Rows of (code, a, b, coefficient, depth).

    A reference is a row number or, if negative, the complement of a constant that needs no row.
    A sum's row is `a + coefficient * b`. Depth is that of the innermost loop that moves the value.
    """

    def __init__(self) -> None:
        self.rows: list[tuple[int, int, int, int, int]] = []
        self._references: dict[Expr, int] = {}

    def reference(self, value: Int) -> int:
        if not isinstance(value, Expr):
            return ~int(value) if value >= 0 else self._append(CONSTANT, value, 0, 0, 0)
        if value not in self._references:
            self._references[value] = self._flatten(value)
        return self._references[value]

    def _flatten(self, value: Expr) -> int:
        if value.op == Op.VARIABLE:
            return self._append(value.op, value.args[0].register, 0, 0, value.args[0].depth)
        if value.op == Op.SUM:
            constant, terms = linear_form(value)
            total = self.reference(constant)
            # Slow terms first, so that their partial sums stay cached while inner loops turn.
            for term in sorted(terms, key=lambda term: self._depth(self.reference(term))):
                addend = self.reference(term)
                total = self._append(Op.SUM, total, addend, terms[term], self._depth(addend))
            return total
        a, b = (self.reference(arg) for arg in value.args)
        depth = VOLATILE if value.op == Op.REGISTER_AT else max(self._depth(a), self._depth(b))
        return self._append(value.op, a, b, 0, depth)

    def _depth(self, reference: int) -> int:
        return self.rows[reference][4] if reference >= 0 else 0

    def _append(self, code: int, a: int, b: int, coefficient: int, depth: int) -> int:
        self.rows.append((int(code), a, b, coefficient, depth))
        return len(self.rows) - 1
