"""The steps of one level's control processors: where each term is worked out.

A term goes before the outermost loop that leaves its registers alone, or else where it is first
needed, and is worked out again only after one of them is written. So a processor need not track
which terms are stale. A term that could fail is the exception: it is worked out only for an
instruction that uses it, and each time.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from maiaray.emulator.chip.terms import Fields, Term, Terms, TermSum
from maiaray.emulator.isa.expr import Int, high, low
from maiaray.emulator.isa.program import Instruction, Opcode

Sourced = tuple[Fields, int]
"""A step, and the instruction that it serves."""


class _Loop:
    def __init__(self, written: set[int]) -> None:
        self.written = written
        self.entry: list[Sourced] = []
        """Taken once, if the loop runs at all."""
        self.body: list[Sourced] = []
        self.is_open = True


class Microcode:
    """Give it each instruction by `begin`, and then `control`, or formulas and `issue`."""

    def __init__(self, registers: int, instructions: Iterable[Instruction]) -> None:
        self._terms = Terms(registers)
        self._written_in_loops = iter(_written_in_loops(instructions))
        self._loops = [_Loop(set())]
        self._clock = 0
        self._written_at = [0] * registers
        self._known: dict[Term, tuple[_Loop, int]] = {}
        self._constants: dict[int, Fields] = {}
        self.formulas: list[Fields] = []
        self.rows: list[Fields] = []
        self.begin(0)

    @property
    def word_count(self) -> int:
        """The last is the processor's credit."""
        return self._terms.word_count + 1

    def steps(self) -> list[Sourced]:
        return [*self._loops[0].body, (self._terms.step("STOP"), self._instruction)]

    def begin(self, instruction: int) -> None:
        self._instruction = instruction
        self._risky: list[Fields] = []
        self._risked: set[Term] = set()

    def formula(self, value: Int) -> Fields:
        if isinstance(value, int):
            if value not in self._constants:
                self._constants[value] = self._terms.formula(value).fields()
            return self._constants[value]
        return self._needed(value).fields()

    def span(self, values: Iterable[Int]) -> Fields:
        first = len(self.formulas)
        self.formulas += map(self.formula, values)
        return {"first": first, "count": len(self.formulas) - first}

    def condition(self, value: Int) -> Fields:
        """The instruction's later formulas are read only if this is not 0."""
        if low(value) <= 0:
            self._risky.append(self._terms.step("SKIP", a=self._needed(value)))
        return self.formula(value)

    def issue(self, row: Fields, instruction: Instruction) -> None:
        self._emit(self._terms.step("ISSUE", len(self.rows)))
        self.rows.append(row)
        self._write(_written(instruction))

    def control(self, instruction: Instruction) -> None:
        arguments: Sequence[Any] = instruction.arguments
        if instruction.opcode == Opcode.SET:
            step, terms = self._terms.assignment(self._terms.address(arguments[0]), arguments[1])
            for term in terms:
                self._need(term)
            self._emit(step)
            self._write(_written(instruction))
        elif instruction.opcode == Opcode.LOOP:
            self._emit(self._terms.step("LOOP", arguments[0], self._needed(arguments[2])))
            self._loops.append(_Loop(next(self._written_in_loops)))
            self._write(self._loops[-1].written)
        else:
            loop = self._loops.pop()
            loop.is_open = False
            outer = self._loops[-1].body
            start = outer[-1][0]
            start["jump"] = len(loop.entry) + len(loop.body) + 2
            outer += loop.entry + loop.body
            self._emit(self._terms.step("END", start["target"]) | {"jump": -len(loop.body)})

    def _emit(self, step: Fields) -> None:
        risky = self._risky
        while risky and risky[-1]["code"] == "SKIP":
            risky.pop()
        for at, each in enumerate(risky):
            if each["code"] == "SKIP":
                each["jump"] = len(risky) - at
        self._loops[-1].body += [(each, self._instruction) for each in (*risky, step)]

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
        loop, steps = self._loops[-1], self._loops[-1].body
        for outer in self._loops[1:]:
            if outer.written.isdisjoint(term.inputs):
                loop, steps = outer, outer.entry
                break
        steps.append((term.step, self._instruction))
        self._known[term] = loop, self._clock

    def _is_known(self, term: Term) -> bool:
        if term not in self._known:
            return False
        loop, known_at = self._known[term]
        return loop.is_open and max(map(self._written_at.__getitem__, term.inputs)) <= known_at


def _written(instruction: Instruction) -> range:
    if instruction.opcode not in (Opcode.SET, Opcode.LOAD, Opcode.LOOP):
        return range(0)
    register = instruction.arguments[0]
    return range(low(register), high(register) + 1 + (instruction.opcode == Opcode.LOOP))


def _written_in_loops(instructions: Iterable[Instruction]) -> list[set[int]]:
    """For each loop, in the order of their starts."""
    every: list[set[int]] = []
    nest: list[set[int]] = [set()]
    for instruction in instructions:
        if instruction.opcode == Opcode.LOOP:
            every.append(set())
            nest.append(every[-1])
        elif instruction.opcode == Opcode.END:
            inner = nest.pop()
            nest[-1] |= inner
        nest[-1].update(_written(instruction))
    return every
