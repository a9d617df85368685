"""Expressions flattened to rows of integers, the form that control processors read."""

from array import array
from itertools import accumulate

from maiaray.isa.expr import VOLATILE, Expr, Int, Op, high, linear_form, low

CONSTANT = -1
"""The row code of a negative constant. Other rows carry an `Op`."""

ROW_WORDS, FLAGS_IN_A_WORD = 4, 32


class ExpressionTable:
    """Rows of (code, a, b, coefficient), after an empty one for each register.

    A reference is a row number or, if negative, the complement of a constant that needs no row.
    A sum's row is `a + coefficient * b`.
    """

    def __init__(self, registers: int) -> None:
        self.registers = registers
        self.rows = [(int(Op.VARIABLE), 0, 0, 0)] * registers
        self._inputs = [frozenset([register]) for register in range(registers)]
        self._depths = [0] * registers
        """Of the innermost loop that moves each row's value."""
        self._references: dict[Expr, int] = {}

    def reference(self, value: Int) -> int:
        if not isinstance(value, Expr):
            return ~int(value) if value >= 0 else self._append((CONSTANT, value, 0, 0), 0)
        if value not in self._references:
            self._references[value] = self._flatten(value)
        return self._references[value]

    def words(self) -> "array[int]":
        """The rows, and then what each register's change makes stale.

        That is pairs of a word of flags and a mask of the rows in it. A register's own row says
        where its pairs begin and end.
        """
        masks: list[dict[int, int]] = [{} for _ in range(self.registers)]
        for row in range(self.registers, len(self.rows)):
            word, bit = divmod(row, FLAGS_IN_A_WORD)
            for register in self._inputs[row]:
                masks[register][word] = masks[register].get(word, 0) | 1 << bit
        ends = list(accumulate((2 * len(own) for own in masks), initial=ROW_WORDS * len(self.rows)))
        heads = [(Op.VARIABLE, *ends[at : at + 2], 0) for at in range(self.registers)]
        pairs = [pair for own in masks for pair in own.items()]
        parts = (*heads, *self.rows[self.registers :], *pairs)
        return array("q", [word for part in parts for word in part])

    def _flatten(self, value: Expr) -> int:
        if value.op == Op.VARIABLE:
            register: int = value.args[0].register
            self._depths[register] = value.args[0].depth
            return register
        if value.op == Op.SUM:
            constant, terms = linear_form(value)
            total = self.reference(constant)
            # Slow terms first, so that their partial sums are kept while inner loops turn.
            for term in sorted(terms, key=lambda term: self._depth(self.reference(term))):
                addend = self.reference(term)
                row = (Op.SUM, total, addend, terms[term])
                total = self._append(row, self._depth(addend), total, addend)
            return total
        a, b = (self.reference(arg) for arg in value.args)
        if value.op != Op.REGISTER_AT:
            return self._append((value.op, a, b, 0), max(self._depth(a), self._depth(b)), a, b)
        first, index = value.args
        run = range(max(first + low(index), 0), min(first + high(index) + 1, self.registers))
        return self._append((value.op, a, b, 0), VOLATILE, b, *run)

    def _depth(self, reference: int) -> int:
        return self._depths[reference] if reference >= 0 else 0

    def _append(self, row: tuple[int, int, int, int], depth: int, *operands: int) -> int:
        self.rows.append(row)
        self._depths.append(depth)
        self._inputs.append(frozenset().union(*[self._inputs[n] for n in operands if n >= 0]))
        return len(self.rows) - 1
