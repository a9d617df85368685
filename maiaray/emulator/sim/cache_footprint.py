"""The memory that one node touches nearly every time it runs, listed for prefetching.

In a large pod, a node's state is evicted from the CPU cache before it runs again. Chasing its
pointers then costs a miss each, whereas prefetches overlap.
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
        """Prefetch it. False, and nothing is done, if it has grown too large to be worth it."""
        if self._lines > _MOST_LINES:
            return False
        for at in range(self._count):
            span = self._spans[at]
            prefetch(cython.cast(Address, span >> 6 << 6), ((span & 63) + 1) << 6)
        return True
