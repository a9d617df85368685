cimport cython
from libc.string cimport memset
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport GUARD_BYTES, Address, poison, unpoison

@cython.final
cdef class Arena:
    cdef list _slabs
    cdef size_t _free, _end, _least_bytes

    @cython.locals(start=size_t, span_bytes=size_t)
    cdef Address take(self, size_t size_bytes) except NULL
