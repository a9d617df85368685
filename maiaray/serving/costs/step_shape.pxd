cimport cython
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class StepShape:
    cdef readonly i64[::1] starts, stops, steady_stops
    cdef readonly signed char[::1] answered
    cdef readonly i64 count, rows, longest, decodes, decoded_tokens, steady
    cdef public i64 ahead
    cdef i64 _steady_tokens

    cpdef object clear(self)
    cpdef object add_steady(self, i64 stop)
    @cython.locals(later=i64)
    cpdef object remove_steady(self, i64 place)
    cpdef object add(self, i64 start, i64 stop, bint answered)
