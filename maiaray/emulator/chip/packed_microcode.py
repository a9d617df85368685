"""Microcode laid out in memory, for all the control processors of its level."""

import cython

from maiaray.emulator.sim.arena import Arena

if not cython.compiled:
    from maiaray.emulator.chip.microcode_structs import (
        CodeRow,
        Formula,
        Formulas,
        MicroStep,
        MicroStepFields,
        RowFields,
    )


class PackedMicrocode:
    def __init__(self, rows: int) -> None:
        self._arena = Arena(0)
        self.rows: CodeRow = cython.cast(CodeRow, self._arena.take(rows * cython.sizeof(RowFields)))

    def reserve(self, instructions: list[int], formulas: int, word_count: int) -> None:
        """`instructions` has the one that each step serves."""
        self._instructions, self.word_count = instructions, word_count
        room = self._arena.take(len(instructions) * cython.sizeof(MicroStepFields))
        self.steps: MicroStep = cython.cast(MicroStep, room)
        room = self._arena.take(formulas * cython.sizeof(Formula))
        self.formulas: Formulas = cython.cast(Formulas, room)

    def instruction(self, step: MicroStep) -> int:
        """The index of the instruction that a step belongs to."""
        offset: int = cython.cast(cython.size_t, step) - cython.cast(cython.size_t, self.steps)
        number: int = offset // cython.sizeof(MicroStepFields)
        return self._instructions[number]
