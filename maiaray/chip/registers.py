"""A control processor's registers, and the expressions that it evaluates over them."""

from array import array

from maiaray.isa.expr import Op
from maiaray.isa.table import CONSTANT

# Copies that compile to C integers.
_CONSTANT, _VARIABLE, _SUM, _MULTIPLY = CONSTANT, int(Op.VARIABLE), int(Op.SUM), int(Op.MULTIPLY)
_DIVIDE, _MODULO, _MINIMUM = int(Op.DIVIDE), int(Op.MODULO), int(Op.MINIMUM)
_MAXIMUM, _LESS, _EQUAL = int(Op.MAXIMUM), int(Op.LESS), int(Op.EQUAL)


class Registers:
    """A result is kept until a register of its loop depth, or of an outer one, changes."""

    def __init__(self, table: "array[int]", registers: int, depths: int) -> None:
        self._table = table
        self._registers = array("q", bytes(8 * registers))
        self._results = array("q", bytes(16 * (len(table) // 5)))
        self._changed = array("q", [1] * depths)
        self._tick = 1

    def read(self, register: int) -> int:
        return self._registers[register]

    def write(self, register: int, depth: int, value: int) -> None:
        self._registers[register] = value
        self._tick += 1
        for inner in range(depth, len(self._changed)):
            self._changed[inner] = self._tick

    def clear(self) -> None:
        for register in range(len(self._registers)):
            self._registers[register] = 0
        self.write(0, 0, 0)

    def copy_from(self, other: "Registers") -> None:
        for register in range(len(self._registers)):
            self._registers[register] = other._registers[register]
        self.write(0, 0, other._registers[0])

    def value(self, reference: int) -> int:
        return ~reference if reference < 0 else self._row_value(reference)

    def _row_value(self, row: int) -> int:
        at = (row << 2) + row
        kept = row << 1
        if self._results[kept] >= self._changed[self._table[at + 4]]:
            return self._results[kept + 1]
        result = self._compute(at)
        self._results[kept] = self._tick
        self._results[kept + 1] = result
        return result

    def _compute(self, at: int) -> int:
        code = self._table[at]
        if code == _VARIABLE:
            return self._registers[self._table[at + 1]]
        if code == _CONSTANT:
            return self._table[at + 1]
        a = self.value(self._table[at + 1])
        b = self.value(self._table[at + 2])
        if code == _SUM:
            return a + self._table[at + 3] * b
        if code == _MULTIPLY:
            return a * b
        if code == _MINIMUM:
            return min(a, b)
        if code == _MAXIMUM:
            return max(a, b)
        if code == _DIVIDE:
            return a // b
        if code == _MODULO:
            return a % b
        if code == _LESS:
            return 1 if a < b else 0
        if code == _EQUAL:
            return 1 if a == b else 0
        return self._registers[a + b]
