cimport cython
from maiaray.sim.clock cimport i64

cdef i64 _ENTROPIES, _KEPT, _SENT, _FRESH, _TAKEN, _GIVEN, _WORDS

cdef class Congestion:
    cdef public i64 window_bytes
    cdef i64 least_bytes, most_bytes, step_bytes, regain_bytes, planes
    cdef double credit
    cdef i64 sent
    cdef i64[::1] words

    cpdef i64 entropy(self, i64 plane) except -1
    @cython.locals(gained_bytes=i64)
    cpdef object acknowledged(self, i64 size_bytes, bint marked, i64 entropy)
    cpdef object timed_out(self, i64 size_bytes, bint silent)
    cdef object _resize(self, i64 change_bytes)
    cdef i64 lead(self, i64 plane) except? -1
