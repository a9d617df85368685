"""Microcode laid out in memory, for all the control processors of its level."""

import cython

from maiaray.emulator.chip.microcode import Microcode
from maiaray.emulator.isa.program import Opcode
from maiaray.emulator.sim.arena import Arena

if not cython.compiled:
    import maiaray.emulator.chip.microcode_structs as ops
    from maiaray.emulator.chip.microcode_structs import (
        CodeRow,
        Formula,
        Formulas,
        MicroStep,
        MicroStepFields,
        RowFields,
    )

_ACTIONS = {
    **dict.fromkeys((Opcode.SYNC, Opcode.PAUSE), ops.PASS),
    **dict.fromkeys((Opcode.COPY, Opcode.GATHER, Opcode.SCATTER), ops.MOVE),
    **dict.fromkeys((Opcode.CONVOLVE, Opcode.MULTIPLY, Opcode.VECTOR), ops.COMPUTE),
    Opcode.SEND: ops.SEND,
    Opcode.RECEIVE: ops.RECEIVE,
    Opcode.LOAD: ops.LOAD,
}
_CODES = {
    "ASSIGN": ops.ASSIGN,
    "ISSUE": ops.ISSUE,
    "LOOP": ops.LOOP,
    "END": ops.END,
    "SKIP": ops.SKIP,
    "STOP": ops.STOP,
    "SUM": ops.SUM,
    "MULTIPLY": ops.MULTIPLY,
    "DIVIDE": ops.DIVIDE,
    "MODULO": ops.MODULO,
    "MINIMUM": ops.MINIMUM,
    "MAXIMUM": ops.MAXIMUM,
    "LESS": ops.LESS,
    "EQUAL": ops.EQUAL,
}


class PackedMicrocode:
    def __init__(self, microcode: Microcode) -> None:
        self._arena = Arena(0)
        steps, rows, formulas = microcode.steps(), microcode.rows, microcode.formulas
        self.word_count = microcode.word_count
        self._instructions = [instruction for _, instruction in steps]
        self.steps: MicroStep = cython.cast(
            MicroStep, self._arena.take(len(steps) * cython.sizeof(MicroStepFields))
        )
        for at in range(len(steps)):
            self.steps[at] = steps[at][0] | {"code": _CODES[steps[at][0]["code"]]}
        self.rows: CodeRow = cython.cast(
            CodeRow, self._arena.take(len(rows) * cython.sizeof(RowFields))
        )
        for at in range(len(rows)):
            self.rows[at] = rows[at] | {"action": _ACTIONS[rows[at]["opcode"]]}
        room = self._arena.take(len(formulas) * cython.sizeof(Formula))
        self.formulas: Formulas = cython.cast(Formulas, room)
        for at in range(len(formulas)):
            self.formulas[at] = formulas[at]

    def instruction(self, step: MicroStep) -> int:
        """The index of the instruction that a step belongs to."""
        offset: int = cython.cast(cython.size_t, step) - cython.cast(cython.size_t, self.steps)
        number: int = offset // cython.sizeof(MicroStepFields)
        return self._instructions[number]
