"""Memory for the structs of one partition. All of it is freed together."""

import cython
import numpy as np

if not cython.compiled:
    from ctypes import memset

    from maiaray.emulator.sim.pointers import Address

_FIRST_BYTES, _SLAB_BYTES = 1 << 17, 1 << 23
"""NumPy asks for huge pages for the larger size. A small run is quicker without them."""


class Arena:
    """Whatever points into it must also hold it."""

    def __init__(self, least_bytes: int = _FIRST_BYTES) -> None:
        """It grows by at least that much at first, or by no more than is taken if that is 0."""
        self._least_bytes = least_bytes
        self._slabs: list[object] = []
        self._free = self._end = 0

    def take(self, size_bytes: int) -> Address:
        """Zeros, in cache lines of their own."""
        size_bytes = (size_bytes // 64 + (size_bytes % 64 > 0) + (size_bytes == 0)) * 64
        if self._free + size_bytes > self._end:
            slab = np.empty(max(size_bytes + 64, self._least_bytes), np.uint8)
            self._least_bytes = _SLAB_BYTES if self._least_bytes else 0
            self._slabs.append(slab)
            self._free = (slab.ctypes.data + 63) // 64 * 64
            self._end = slab.ctypes.data + slab.size
        start = self._free
        self._free += size_bytes
        memset(cython.cast(Address, start), 0, size_bytes)
        return cython.cast(Address, start)
