# cython: overflowcheck=False
# The hash wraps on purpose. Every other sum is an index, and those are checked.
"""Numbers the distinct operands of a run, so that a repeat costs two words instead of a record."""

import numpy as np

from maiaray.emulator.checks.history import Integers
from maiaray.emulator.trace.words import OPERAND_WORDS

_WIDTH = len(OPERAND_WORDS)
_INSTRUCTION, _BUFFER = OPERAND_WORDS.index("instruction"), OPERAND_WORDS.index("buffer")
_MULTIPLIER = 0x9E3779B97F4A7C15
_FIRST_ROOM = 256


class OperandIndex:
    def __init__(self, wanted: Integers) -> None:
        """`wanted` is 1 for each buffer whose operands matter."""
        self._wanted = wanted
        self.count = 0
        self._records = np.empty(_FIRST_ROOM * _WIDTH, np.int64)
        self._table = np.full(2 * _FIRST_ROOM, -1, np.int64)

    def records(self) -> bytes:
        """The first record of each number."""
        return np.asarray(self._records)[: self.count * _WIDTH].tobytes()

    def number(self, words: Integers) -> Integers:
        """Two rows: the instruction and the number of each wanted record."""
        found = np.empty((2, len(words) // _WIDTH), np.int64)
        instructions, numbers = found[0], found[1]
        self._words = words
        kept = 0
        for record in range(len(numbers)):
            at = record * _WIDTH
            if self._wanted[words[at + _BUFFER]]:
                instructions[kept] = words[at + _INSTRUCTION]
                numbers[kept] = self._find(at)
                kept += 1
        return found[:, :kept].copy()

    def _find(self, at: int) -> int:
        place = self._home(at)
        while self._table[place] >= 0:
            if self._matches(at, self._table[place] * _WIDTH):
                return int(self._table[place])
            place = (place + 1) & (len(self._table) - 1)
        self._table[place] = self.count
        for word in range(_WIDTH):
            self._records[self.count * _WIDTH + word] = self._words[at + word]
        self.count += 1
        if self.count * _WIDTH == len(self._records):
            self._grow()
        return self.count - 1

    def _home(self, at: int) -> int:
        mixed = 0
        for word in range(_WIDTH):
            if word != _INSTRUCTION:
                mixed = (mixed + self._words[at + word]) * _MULTIPLIER
        return (mixed >> 32) & (len(self._table) - 1)

    def _matches(self, at: int, known: int) -> bool:
        for word in range(_WIDTH):
            if self._words[at + word] != self._records[known + word] and word != _INSTRUCTION:
                return False
        return True

    def _grow(self) -> None:
        words, count = self._words, self.count
        self._words = self._records
        self._records = np.empty(2 * count * _WIDTH, np.int64)
        self._table = np.full(4 * count, -1, np.int64)
        self.count = 0
        for record in range(count):
            self._find(record * _WIDTH)
        self._words = words
