cimport cython
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class Clocks:
    cdef i64 slots, _used, _spare
    cdef int[::1] ticks

    cdef object join(self, i64 clock, i64 other)
    cdef i64 copy(self, i64 other) except -1
    cdef object release(self, i64 clock)
