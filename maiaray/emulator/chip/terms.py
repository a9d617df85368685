"""Expressions broken into the steps that a control processor takes. Equal parts are shared."""

import cython

from maiaray.emulator.isa.expr import VOLATILE, Expr, Int, Op, high, linear_form, low

if not cython.compiled:
    import maiaray.emulator.chip.microcode_structs as ops
    from maiaray.emulator.chip.microcode_structs import Formula, MicroStepFields

_LIMIT = 1 << 63
_CODES = {
    Op.MULTIPLY: ops.MULTIPLY,
    Op.DIVIDE: ops.DIVIDE,
    Op.MODULO: ops.MODULO,
    Op.MINIMUM: ops.MINIMUM,
    Op.MAXIMUM: ops.MAXIMUM,
    Op.LESS: ops.LESS,
    Op.EQUAL: ops.EQUAL,
}
# Looking up an enum's member takes longer than all else that is done for a term.
_SUM, _VARIABLE, _REGISTER_AT = Op.SUM, Op.VARIABLE, Op.REGISTER_AT


class Step:
    fields: "MicroStepFields"


class Term:
    """One of a processor's words, and the step that works it out unless it is a register."""

    def __init__(self, word: int, inputs: frozenset[int]) -> None:
        self.word, self.inputs = word, inputs
        """`inputs` are the registers that it depends on."""
        self.step: Step | None = None
        self.operands: list[Term] = []
        self.risky = False
        """Its bounds do not rule out a division by zero or an overflow."""


class TermSum:
    first: Term
    second: Term
    fields: "Formula"


def _term_sum(constant: int, first: Term, second: Term) -> TermSum:
    total = TermSum.__new__(TermSum)
    total.first, total.second, total.fields.constant = first, second, constant
    total.fields.first, total.fields.second = first.word, second.word
    return total


class Address:
    """One of a run of registers."""

    def __init__(self, first: int, offset: Term, candidates: range) -> None:
        self.first, self.offset, self.candidates = first, offset, candidates


class Terms:
    def __init__(self, registers: int) -> None:
        self._registers = [Term(register, frozenset([register])) for register in range(registers)]
        self._zero = Term(registers, frozenset())
        self.nothing = _term_sum(0, self._zero, self._zero)
        self._nowhere = Address(registers, self._zero, range(0))
        self._formulas: dict[Expr, TermSum] = {}
        self._terms: dict[tuple[object, ...], Term] = {}
        self.word_count = registers + 1

    def formula(self, value: Int) -> TermSum:
        if not isinstance(value, Expr):
            return _term_sum(value, self._zero, self._zero) if value else self.nothing
        found = self._formulas.get(value)
        if found is None:
            found = self._formulas[value] = self._lower(value)
        return found

    def address(self, register: Int) -> Address:
        if not isinstance(register, Expr):
            return Address(register, self._zero, range(register, register + 1))
        first = linear_form(register)[0]
        candidates = range(max(low(register), 0), min(high(register) + 1, len(self._registers)))
        return Address(first, self._word(self.formula(register - first)), candidates)

    def assignment(self, target: Address, value: Int) -> tuple[Step, list[Term]]:
        """One step for most of a ring's bookkeeping, and the terms that it needs."""
        modulus, source = 0, self._nowhere
        if isinstance(value, Expr) and value.op is Op.MODULO and isinstance(value.args[1], int):
            value, modulus = value.args if value.args[1] > 0 else (value, 0)
        for term, by in linear_form(value)[1].items():
            if term.op is _REGISTER_AT and by == 1:
                value, source = value - term, self.address(sum(term.args))
                break
        a = self.formula(value)
        step = self._step(ops.ASSIGN, target.first, a, self.nothing, modulus, source)
        step.fields.target_index = target.offset.word
        return step, [a.first, a.second, source.offset, target.offset]

    def step(self, code: int, target: int, a: TermSum) -> Step:
        return self._step(code, target, a, self.nothing, 0, self._nowhere)

    def _step(
        self, code: int, target: int, a: TermSum, b: TermSum, factor: int, source: Address
    ) -> Step:
        step = Step.__new__(Step)
        step.fields.code, step.fields.factor = code, factor
        step.fields.target, step.fields.target_index = target, self._zero.word
        step.fields.source, step.fields.source_index = source.first, source.offset.word
        step.fields.a, step.fields.b = a.fields, b.fields
        return step

    def _lower(self, value: Expr) -> TermSum:
        op, nothing = value.op, self.nothing
        if op is _SUM:
            constant, terms = linear_form(value)
            # Slow terms first, so that their partial sums are kept while inner loops run.
            ordered = (
                sorted(terms.items(), key=_change_rate) if len(terms) > 1 else [*terms.items()]
            )
            return self._sum(constant, ordered)
        if op is _VARIABLE:
            term = self._registers[value.args[0].register]
        elif op is _REGISTER_AT:
            term = self._term(ops.ASSIGN, nothing, nothing, 0, self.address(sum(value.args)), False)
        else:
            code, (a, b) = _CODES[op], value.args
            risky = code == ops.MULTIPLY and _reach(value) >= _LIMIT
            if code in (ops.DIVIDE, ops.MODULO):
                risky = low(b) <= 0 <= high(b) or (high(b) < 0 and _reach(a) >= _LIMIT)
            term = self._term(code, self.formula(a), self.formula(b), 0, self._nowhere, risky)
        return _term_sum(0, term, self._zero)

    def _sum(self, constant: int, terms: list[tuple[Expr, int]]) -> TermSum:
        if not terms:
            return self.formula(constant)
        *rest, (last, by) = terms
        addend, reach = self.formula(last), abs(constant)
        for term, times in terms:
            reach += abs(times) * _reach(term)
        if reach >= _LIMIT:
            checked = self._term(
                ops.SUM, self._sum(constant, rest), addend, by, self._nowhere, True
            )
            return _term_sum(0, checked, self._zero)
        if by == 1:
            return _term_sum(constant, addend.first, self._word(self._sum(0, rest)))
        total = self._term(ops.SUM, self._sum(0, rest), addend, by, self._nowhere, False)
        return _term_sum(constant, total, self._zero)

    def _word(self, formula: TermSum) -> Term:
        if formula.fields.constant == 0 and formula.second is self._zero:
            return formula.first
        return self._term(ops.ASSIGN, formula, self.nothing, 0, self._nowhere, False)

    def _term(
        self, code: int, a: TermSum, b: TermSum, factor: int, source: Address, risky: bool
    ) -> Term:
        operands = (a.first, a.second, b.first, b.second, source.offset)
        constants = (a.fields.constant, b.fields.constant, factor, source.first, source.candidates)
        key = (code, operands, constants, risky)
        term = self._terms.get(key)
        if term is None:
            term = self._terms[key] = Term(self.word_count, frozenset(source.candidates))
            term.step, term.risky = self._step(code, term.word, a, b, factor, source), risky
            self.word_count += 1
            for operand in operands:
                if operand.inputs:
                    term.inputs = term.inputs | operand.inputs if term.inputs else operand.inputs
                if operand.step is not None:
                    term.operands.append(operand)
                    term.risky = term.risky or operand.risky
        return term


def _reach(value: Int) -> int:
    return max(-low(value), high(value))


def _change_rate(summand: tuple[Expr, int]) -> tuple[int, int]:
    term = summand[0]
    if term.op is _REGISTER_AT:
        return VOLATILE, 0
    return max([(each.depth, each.register) for each in term.variables])
