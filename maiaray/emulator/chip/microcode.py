"""The steps of one level's control processors: where each term is worked out.

A term goes before the outermost loop that leaves its registers alone, or else where it is first
needed, and is worked out again only after one of them is written. So a processor need not track
which terms are stale. A term that could fail is the exception: it is worked out only for an
instruction that uses it, and each time.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import cython

from maiaray.emulator.chip.packed_microcode import PackedMicrocode
from maiaray.emulator.chip.terms import Step, Term, Terms, TermSum
from maiaray.emulator.isa.expr import Int, high, low
from maiaray.emulator.isa.program import Instruction, Opcode

if not cython.compiled:
    import maiaray.emulator.chip.microcode_structs as ops
    from maiaray.emulator.chip.microcode_structs import Formula, FormulaSpan

Sourced = tuple[Step, int]
"""A step, and the instruction that it serves."""

_SET, _LOAD, _LOOP, _END = Opcode.SET, Opcode.LOAD, Opcode.LOOP, Opcode.END


class _Loop:
    def __init__(self, written: set[int]) -> None:
        self.written = written
        self.entry: list[Sourced] = []
        """Taken once, if the loop runs at all."""
        self.body: list[Sourced] = []
        self.is_open = True


class Microcode:
    """Give it each instruction by `begin`, and then `control`, or formulas and `issue`."""

    _span: "FormulaSpan"

    def __init__(self, registers: int, instructions: Iterable[Instruction]) -> None:
        self._terms = Terms(registers)
        self._written_in_loops = iter(_written_in_loops(instructions))
        self._loop = _Loop(set())
        self._loops = [self._loop]
        self._clock = 0
        self._written_at = [0] * registers
        self._known: dict[Term, tuple[_Loop, int]] = {}
        self._formulas: list[TermSum] = []
        self.begin(0)

    def pack(self, packed: PackedMicrocode) -> None:
        steps = [
            *self._loop.body,
            (self._terms.step(ops.STOP, 0, self._terms.nothing), self._instruction),
        ]
        # The last word is the processor's credit.
        packed.reserve([each[1] for each in steps], len(self._formulas), self._terms.word_count + 1)
        for at in range(len(steps)):
            step = steps[at][0]
            packed.steps[at] = step.fields
        for at in range(len(self._formulas)):
            packed.formulas[at] = self._formulas[at].fields

    def begin(self, instruction: int) -> None:
        self._instruction = instruction
        self._risky: list[Step] = []
        self._risked: set[Term] = set()

    def formula(self, value: Int) -> "Formula":
        return self._needed(value).fields

    def span(self, values: Iterable[Int]) -> "FormulaSpan":
        self._span.first = len(self._formulas)
        for value in values:
            self._formulas.append(self._needed(value))
        self._span.count = len(self._formulas) - self._span.first
        return self._span

    def condition(self, value: Int) -> "Formula":
        """The instruction's later formulas are read only if this is not 0."""
        if low(value) <= 0:
            self._risky.append(self._terms.step(ops.SKIP, 0, self._needed(value)))
        return self.formula(value)

    def issue(self, row: int, instruction: Instruction) -> None:
        self._emit(self._terms.step(ops.ISSUE, row, self._terms.nothing))
        self._write(_written(instruction))

    def control(self, instruction: Instruction) -> None:
        arguments: Sequence[Any] = instruction.arguments
        if instruction.opcode is _SET:
            step, terms = self._terms.assignment(self._terms.address(arguments[0]), arguments[1])
            for term in terms:
                self._need(term)
            self._emit(step)
            self._write(_written(instruction))
        elif instruction.opcode is _LOOP:
            self._emit(self._terms.step(ops.LOOP, arguments[0], self._needed(arguments[2])))
            self._loop = _Loop(next(self._written_in_loops))
            self._loops.append(self._loop)
            self._write(self._loop.written)
        else:
            loop = self._loops.pop()
            loop.is_open = False
            self._loop = self._loops[len(self._loops) - 1]
            start = self._loop.body[len(self._loop.body) - 1][0]
            start.fields.jump = len(loop.entry) + len(loop.body) + 2
            self._loop.body += loop.entry + loop.body
            step = self._terms.step(ops.END, start.fields.target, self._terms.nothing)
            step.fields.jump = -len(loop.body)
            self._emit(step)

    def _emit(self, step: Step) -> None:
        risky, count = self._risky, len(self._risky)
        while count and risky[count - 1].fields.code == ops.SKIP:
            count -= 1
        for at in range(count):
            if risky[at].fields.code == ops.SKIP:
                risky[at].fields.jump = count - at
            self._loop.body.append((risky[at], self._instruction))
        self._loop.body.append((step, self._instruction))

    def _write(self, registers: Iterable[int]) -> None:
        self._clock += 1
        for register in registers:
            self._written_at[register] = self._clock

    def _needed(self, value: Int) -> TermSum:
        formula = self._terms.formula(value)
        self._need(formula.first)
        self._need(formula.second)
        return formula

    def _need(self, term: Term) -> None:
        if term.step is None or term in self._risked or self._is_known(term):
            return
        for operand in term.operands:
            self._need(operand)
        if term.risky:
            self._risked.add(term)
            self._risky.append(term.step)
            return
        loop, steps = self._loop, self._loop.body
        for depth in range(1, len(self._loops)):
            if self._loops[depth].written.isdisjoint(term.inputs):
                loop = self._loops[depth]
                steps = loop.entry
                break
        steps.append((term.step, self._instruction))
        self._known[term] = loop, self._clock

    def _is_known(self, term: Term) -> bool:
        known = self._known.get(term)
        if known is None:
            return False
        loop, known_at = known
        for register in term.inputs:
            if self._written_at[register] > known_at:
                return False
        return loop.is_open


def _written(instruction: Instruction) -> range:
    opcode = instruction.opcode
    if opcode is not _SET and opcode is not _LOAD and opcode is not _LOOP:
        return range(0)
    register = instruction.arguments[0]
    return range(low(register), high(register) + 1 + (opcode is _LOOP))


def _written_in_loops(instructions: Iterable[Instruction]) -> list[set[int]]:
    """For each loop, in the order of their starts."""
    every: list[set[int]] = []
    written: set[int] = set()
    outer: list[set[int]] = []
    for instruction in instructions:
        if instruction.opcode is _LOOP:
            outer.append(written)
            written = set()
            every.append(written)
        elif instruction.opcode is _END:
            inner, written = written, outer.pop()
            written |= inner
        written.update(_written(instruction))
    return every
