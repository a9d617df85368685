cimport cython
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class StepShape:
    cdef readonly i64[::1] starts, stops, steady_stops
    cdef readonly signed char[::1] answered, decoded
    cdef readonly i64 count, rows, decodes, decoded_tokens, steady
    cdef public i64 ahead
    cdef i64 _steady_tokens

    cpdef object clear(self)
    cpdef object add_steady(self, i64 stop)
    @cython.locals(later=i64)
    cpdef object remove_steady(self, i64 place)
    cpdef object add(self, i64 start, i64 stop, bint answered)
    cpdef object add_decode(self, i64 start, i64 stop)
    @cython.locals(own=StepShape, place=i64, start=i64, stop=i64)
    cpdef StepShape dealt(self, i64 cp)
    @cython.locals(total=i64, place=i64, start=i64, stop=i64)
    cpdef i64 scores(self) except -1
    cdef object _add(self, i64 start, i64 stop, bint answered, bint decoded)
