"""A control processor's registers, and the expressions that it evaluates over them."""

from array import array

from maiaray.isa.expr import Op
from maiaray.isa.table import CONSTANT, FLAGS_IN_A_WORD, ROW_WORDS

# Copies that compile to C integers.
_CONSTANT, _SUM, _MULTIPLY = CONSTANT, int(Op.SUM), int(Op.MULTIPLY)
_DIVIDE, _MODULO, _MINIMUM = int(Op.DIVIDE), int(Op.MODULO), int(Op.MINIMUM)
_MAXIMUM, _LESS, _EQUAL = int(Op.MAXIMUM), int(Op.LESS), int(Op.EQUAL)

# The shifts below are by these.
assert (ROW_WORDS, FLAGS_IN_A_WORD) == (4, 32)


class Registers:
    """A row's result is kept until a register that it depends on takes another value.

    One array holds the flags of the rows that are known, and then each row's value, since a large
    pod's time goes to cache misses.
    """

    def __init__(self, table: "array[int]", registers: int) -> None:
        """`table` is from `ExpressionTable.words`."""
        self._table = table
        self._registers = registers
        rows = table[1] // ROW_WORDS
        self._first = -(-rows // FLAGS_IN_A_WORD)
        self._words = array("q", bytes(8 * (self._first + rows)))
        self.clear()

    def read(self, register: int) -> int:
        if not 0 <= register < self._registers:
            raise IndexError(f"there is no register {register}")
        return self._words[self._first + register]

    def write(self, register: int, value: int) -> None:
        if self.read(register) == value:
            return
        self._words[self._first + register] = value
        at, end = self._table[4 * register + 1], self._table[4 * register + 2]
        while at < end:
            self._words[self._table[at]] &= ~self._table[at + 1]
            at += 2

    def clear(self) -> None:
        for word in range(self._first):
            self._words[word] = 0
        for register in range(self._registers):
            self._keep(register, 0)

    def copy_from(self, other: "Registers") -> None:
        for register in range(self._registers):
            if self._words[self._first + register] != other._words[other._first + register]:
                self.write(register, other.read(register))

    def value(self, reference: int) -> int:
        return _value(self, reference)

    def _keep(self, row: int, value: int) -> int:
        flag = 1
        self._words[row >> 5] |= flag << (row & 31)
        self._words[self._first + row] = value
        return value

    def _compute(self, row: int) -> int:
        at = 4 * row
        code = self._table[at]
        if code == _CONSTANT:
            return self._keep(row, self._table[at + 1])
        a = _value(self, self._table[at + 1])
        b = _value(self, self._table[at + 2])
        if code == _SUM:
            return self._keep(row, a + self._table[at + 3] * b)
        return self._keep(row, self._apply(code, a, b))

    def _apply(self, code: int, a: int, b: int) -> int:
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
        return self.read(a + b)


def _value(registers: Registers, reference: int) -> int:
    if reference < 0:
        return ~reference
    if registers._words[reference >> 5] >> (reference & 31) & 1:
        return registers._words[registers._first + reference]
    return registers._compute(reference)
