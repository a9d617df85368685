cimport cython
from maiaray.emulator.sim.clock cimport i64

cdef i64 _NEVER_PS

@cython.final
cdef class StateWalk:
    cdef readonly i64 now_ps, latest_ps, still_ps, period_ps, periods, most_periods, visited
    cdef bint records, compares
    cdef i64[::1] _words

    @cython.locals(earlier=i64)
    cdef i64 change(self, i64 value) except? -1
    cdef i64 open_list(self) except -1
    cdef int close_list(self, i64 opened) except -1
    cdef int require(self, bint condition) except -1
    cdef int same(self, i64 value) except -1
    cdef i64 count(self, i64 value) except? -1
    cdef i64 shifted(self, i64 value, i64 by) except? -1
    cdef i64 time(self, i64 time_ps, bint moves) except? -1
    cdef i64 free(self, i64 time_ps) except? -1
