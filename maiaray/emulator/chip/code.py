"""Microcode laid out in memory, for all the control processors of its level."""

import cython

from maiaray.emulator.chip.microcode import Microcode
from maiaray.emulator.isa.program import Opcode
from maiaray.emulator.sim.arena import Arena

if not cython.compiled:
    from maiaray.emulator.chip.rows import (
        ASSIGN,
        COMPUTE,
        DIVIDE,
        END,
        EQUAL,
        ISSUE,
        LESS,
        LOAD,
        LOOP,
        MAXIMUM,
        MINIMUM,
        MODULO,
        MOVE,
        MULTIPLY,
        PASS,
        RECEIVE,
        SEND,
        SKIP,
        STOP,
        SUM,
        Formula,
        Formulas,
        Row,
        RowFields,
        Step,
        StepFields,
    )

_ACTIONS = {
    **dict.fromkeys((Opcode.SYNC, Opcode.PAUSE), PASS),
    **dict.fromkeys((Opcode.COPY, Opcode.GATHER, Opcode.SCATTER), MOVE),
    **dict.fromkeys((Opcode.CONVOLVE, Opcode.MULTIPLY, Opcode.VECTOR), COMPUTE),
    Opcode.SEND: SEND,
    Opcode.RECEIVE: RECEIVE,
    Opcode.LOAD: LOAD,
}
_CODES = {
    "ASSIGN": ASSIGN,
    "ISSUE": ISSUE,
    "LOOP": LOOP,
    "END": END,
    "SKIP": SKIP,
    "STOP": STOP,
    "SUM": SUM,
    "MULTIPLY": MULTIPLY,
    "DIVIDE": DIVIDE,
    "MODULO": MODULO,
    "MINIMUM": MINIMUM,
    "MAXIMUM": MAXIMUM,
    "LESS": LESS,
    "EQUAL": EQUAL,
}


class Code:
    def __init__(self, microcode: Microcode) -> None:
        self._arena = Arena(0)
        steps, rows, formulas = microcode.steps(), microcode.rows, microcode.formulas
        self.word_count = microcode.word_count
        self._instructions = [instruction for _, instruction in steps]
        self.steps: Step = cython.cast(
            Step, self._arena.take(len(steps) * cython.sizeof(StepFields))
        )
        for at in range(len(steps)):
            self.steps[at] = steps[at][0] | {"code": _CODES[steps[at][0]["code"]]}
        self.rows: Row = cython.cast(Row, self._arena.take(len(rows) * cython.sizeof(RowFields)))
        for at in range(len(rows)):
            self.rows[at] = rows[at] | {"action": _ACTIONS[rows[at]["opcode"]]}
        room = self._arena.take(len(formulas) * cython.sizeof(Formula))
        self.formulas: Formulas = cython.cast(Formulas, room)
        for at in range(len(formulas)):
            self.formulas[at] = formulas[at]

    def instruction(self, step: Step) -> int:
        """The one that a step serves."""
        offset: int = cython.cast(cython.size_t, step) - cython.cast(cython.size_t, self.steps)
        number: int = offset // cython.sizeof(StepFields)
        return self._instructions[number]
