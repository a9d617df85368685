"""Memory for the structs of one partition. All of it is freed together."""

import cython
import numpy as np

if not cython.compiled:
    from ctypes import memset

    from maiaray.emulator.sim.pointers import GUARD_BYTES, Address, poison, unpoison

_FIRST_BYTES, _SLAB_BYTES = 1 << 17, 1 << 23
"""NumPy asks for huge pages for the larger size. A small run is quicker without them."""


class Arena:
    """An object that keeps a pointer into an arena must also keep a reference to it."""

    def __init__(self, least_bytes: int = _FIRST_BYTES) -> None:
        """`least_bytes` is the first slab's size. With 0, each allocation gets its own slab."""
        self._least_bytes = least_bytes
        self._slabs: list[object] = []
        self._free = self._end = 0

    def take(self, size_bytes: int) -> Address:
        """Zeroed memory that shares no cache line with another allocation."""
        span_bytes = (size_bytes + (size_bytes == 0) + 63) // 64 * 64 + GUARD_BYTES
        if self._free + span_bytes > self._end:
            slab = np.empty(max(span_bytes + 64, self._least_bytes), np.uint8)
            self._least_bytes = _SLAB_BYTES if self._least_bytes else 0
            self._slabs.append(slab)
            self._free = (slab.ctypes.data + 63) // 64 * 64
            self._end = slab.ctypes.data + slab.size
            poison(cython.cast(Address, self._free), self._end - self._free)
        start = self._free
        self._free += span_bytes
        unpoison(cython.cast(Address, start), size_bytes)
        memset(cython.cast(Address, start), 0, size_bytes)
        return cython.cast(Address, start)
