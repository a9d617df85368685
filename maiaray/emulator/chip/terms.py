"""Expressions broken into the steps that a control processor takes. Equal parts are shared."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from maiaray.emulator.isa.expr import VOLATILE, Expr, Int, Op, high, linear_form, low

Fields = dict[str, Any]
"""The fields of a struct in chip/microcode_structs.pxd."""

_LIMIT = 1 << 63


class Term:
    """One of a processor's words, and the step that works it out unless it is a register."""

    __slots__ = ("inputs", "operands", "risky", "step", "word")

    def __init__(
        self, word: int, step: Fields | None, operands: Sequence["Term"] = (), risky: bool = False
    ) -> None:
        self.word = word
        self.step = step
        self.operands = [each for each in operands if each.step is not None]
        self.inputs: frozenset[int] = frozenset().union(*[each.inputs for each in operands])
        """The registers that it depends on."""
        self.risky: bool = risky or any(each.risky for each in operands)
        """Its bounds do not rule out a division by zero or an overflow."""


class TermSum(NamedTuple):
    constant: int
    first: Term
    second: Term

    def fields(self) -> Fields:
        return {"constant": self.constant, "first": self.first.word, "second": self.second.word}


class Address(NamedTuple):
    """One of a run of registers."""

    first: int
    offset: Term
    candidates: range


class Terms:
    def __init__(self, registers: int) -> None:
        self._registers = [Term(register, None) for register in range(registers)]
        for term in self._registers:
            term.inputs = frozenset([term.word])
        self._zero = Term(registers, None)
        self._nothing = TermSum(0, self._zero, self._zero)
        self._nowhere = Address(registers, self._zero, range(0))
        self._formulas: dict[Expr, TermSum] = {}
        self._terms: dict[tuple[object, ...], Term] = {}

    @property
    def word_count(self) -> int:
        return len(self._registers) + 1 + len(self._terms)

    def formula(self, value: Int) -> TermSum:
        if not isinstance(value, Expr):
            return TermSum(int(value), self._zero, self._zero)
        if value not in self._formulas:
            self._formulas[value] = self._lower(value)
        return self._formulas[value]

    def address(self, register: Int) -> Address:
        first = linear_form(register)[0]
        candidates = range(max(low(register), 0), min(high(register) + 1, len(self._registers)))
        return Address(first, self._word(self.formula(register - first)), candidates)

    def assignment(self, target: Address, value: Int) -> tuple[Fields, list[Term]]:
        """One step for most of a ring's bookkeeping, and the terms that it needs."""
        modulus, source = 0, self._nowhere
        if isinstance(value, Expr) and value.op == Op.MODULO and isinstance(value.args[1], int):
            value, modulus = value.args if value.args[1] > 0 else (value, 0)
        for term, by in linear_form(value)[1].items():
            if term.op == Op.REGISTER_AT and by == 1:
                value, source = value - term, self.address(sum(term.args))
                break
        a = self.formula(value)
        step = self.step("ASSIGN", target.first, a, factor=modulus, source=source)
        step["target_index"] = target.offset.word
        return step, [a.first, a.second, source.offset, target.offset]

    def step(
        self,
        code: str,
        target: int = 0,
        a: TermSum | None = None,
        b: TermSum | None = None,
        factor: int = 0,
        source: Address | None = None,
    ) -> Fields:
        source = source or self._nowhere
        return {
            "code": code,
            "target": target,
            "target_index": self._zero.word,
            "source": source.first,
            "source_index": source.offset.word,
            "jump": 0,
            "factor": factor,
            "a": (a or self._nothing).fields(),
            "b": (b or self._nothing).fields(),
        }

    def _lower(self, value: Expr) -> TermSum:
        if value.op == Op.SUM:
            constant, terms = linear_form(value)
            # Slow terms first, so that their partial sums are kept while inner loops run.
            return self._sum(
                constant, sorted(terms.items(), key=lambda each: _change_rate(each[0]))
            )
        if value.op == Op.VARIABLE:
            term = self._registers[value.args[0].register]
        elif value.op == Op.REGISTER_AT:
            term = self._term("ASSIGN", self._nothing, source=self.address(sum(value.args)))
        else:
            a, b = value.args
            risky = value.op == Op.MULTIPLY and _reach(value) >= _LIMIT
            if value.op in (Op.DIVIDE, Op.MODULO):
                risky = low(b) <= 0 <= high(b) or (high(b) < 0 and _reach(a) >= _LIMIT)
            term = self._term(value.op.name, self.formula(a), self.formula(b), risky=risky)
        return TermSum(0, term, self._zero)

    def _sum(self, constant: int, terms: list[tuple[Expr, int]]) -> TermSum:
        if not terms:
            return TermSum(constant, self._zero, self._zero)
        *rest, (last, by) = terms
        addend = self.formula(last)
        if abs(constant) + sum([abs(times) * _reach(term) for term, times in terms]) >= _LIMIT:
            checked = self._term("SUM", self._sum(constant, rest), addend, by, risky=True)
            return TermSum(0, checked, self._zero)
        if by == 1:
            return TermSum(constant, addend.first, self._word(self._sum(0, rest)))
        return TermSum(constant, self._term("SUM", self._sum(0, rest), addend, by), self._zero)

    def _word(self, formula: TermSum) -> Term:
        is_one = formula.constant == 0 and formula.second is self._zero
        return formula.first if is_one else self._term("ASSIGN", formula)

    def _term(
        self,
        code: str,
        a: TermSum,
        b: TermSum | None = None,
        factor: int = 0,
        source: Address | None = None,
        risky: bool = False,
    ) -> Term:
        key = (code, a, b, factor, source, risky)
        if key not in self._terms:
            operands = [a.first, a.second, *(b[1:] if b else ())]
            if source:
                operands += [source.offset, *[self._registers[n] for n in source.candidates]]
            word = self.word_count
            step = self.step(code, word, a, b, factor, source)
            self._terms[key] = Term(word, step, operands, risky)
        return self._terms[key]


def _reach(value: Int) -> int:
    return max(-low(value), high(value))


def _change_rate(term: Expr) -> tuple[int, int]:
    if term.op == Op.REGISTER_AT:
        return VOLATILE, 0
    return max([(each.depth, each.register) for each in term.variables])
