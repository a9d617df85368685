cimport cython
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class StepShape:
    cdef readonly i64[::1] starts, stops
    cdef readonly signed char[::1] answered
    cdef readonly i64 count, rows, longest, decodes, decoded_tokens

    cpdef object clear(self)
    cpdef object add(self, i64 start, i64 stop, bint answered)
