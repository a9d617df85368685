"""The memory that one node uses at nearly every turn.

A large pod's nodes have left the cache between their turns. Following their pointers then costs a
trip to memory each, whereas lines that are asked for together come together.
"""

import cython

if not cython.compiled:
    from maiaray.emulator.sim.pointers import Address, list_items, prefetch

_MOST_SPANS, _MOST_LINES = 96, 256


class Footprint:
    """Only a hint: it may name memory that is no longer in use."""

    _spans: list[int]
    """Each is the address of a line, plus the number of lines that follow it."""

    def __init__(self) -> None:
        self._count = self._lines = 0

    def add(self, start: Address, size_bytes: int) -> None:
        first = cython.cast(cython.size_t, start) >> 6
        lines = ((cython.cast(cython.size_t, start) + size_bytes + 63) >> 6) - first
        if self._lines > _MOST_LINES or lines == 0:
            return
        for at in range(self._count):
            if self._spans[at] >> 6 == first and self._spans[at] & 63 >= lines - 1:
                return
        if self._count == _MOST_SPANS or lines > 64:
            self._lines = _MOST_LINES + 1
            return
        self._spans[self._count] = first << 6 | (lines - 1)
        self._count += 1
        self._lines += lines

    def add_object(self, thing: object) -> None:
        if self._lines <= _MOST_LINES:
            self.add(cython.cast(Address, thing), type(thing).__basicsize__)
            if isinstance(thing, list):
                self.add(list_items(thing), 8 * min(len(thing), 8))

    def fetch(self) -> bool:
        """Not if it has grown so large that a turn would use little of it."""
        if self._lines > _MOST_LINES:
            return False
        for at in range(self._count):
            span = self._spans[at]
            prefetch(cython.cast(Address, span >> 6 << 6), ((span & 63) + 1) << 6)
        return True
