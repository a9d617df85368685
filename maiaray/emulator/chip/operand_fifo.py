"""The operands of a queue's instructions, from their issue to their start.

They are stored as plain integers. As objects, a chip's full queues would outgrow the CPU cache.
"""

from array import array

import cython

if not cython.compiled:
    from ctypes import memmove

    from maiaray.emulator.chip.microcode_structs import Numbers
    from maiaray.emulator.sim.pointers import Address, prefetch


class OperandFifo:
    """A pointer returned by `add` or `take` is valid until the next `add`."""

    def __init__(self) -> None:
        self._numbers = array("q", [0])
        self._head = self._tail = 0

    def add(self, count: int) -> Numbers:
        """Append `count` integers, for the caller to fill."""
        if self._tail + count >= len(self._numbers):
            self._make_room(count)
        self._tail += count
        return self._from(self._tail - count)

    def take(self, count: int) -> Numbers:
        if self._head + count > self._tail:
            raise IndexError("an instruction starts that was never issued")
        self._head += count
        prefetch(self._from(self._head), 8 * count)
        return self._from(self._head - count)

    def _make_room(self, count: int) -> None:
        held = self._tail - self._head
        start = cython.cast(Address, self._from(0))
        memmove(start, cython.cast(Address, self._from(self._head)), 8 * held)
        self._head, self._tail = 0, held
        if 2 * (held + count) > len(self._numbers):
            self._numbers = array(
                "q", bytes(memoryview(self._numbers)) + bytes(16 * (held + count))
            )

    def _from(self, at: int) -> Numbers:
        numbers: Numbers = cython.cast(Numbers, cython.address(self._numbers[at]))
        return numbers
