cimport cython
from maiaray.emulator.sim.clock cimport i64

cdef i64 _ENTROPIES, _KEPT, _SENT, _FRESH, _TAKEN, _GIVEN, _WORDS

cdef class Congestion:
    cdef public i64 window_bytes
    cdef i64 least_bytes, most_bytes, step_bytes, regain_bytes, planes
    cdef double credit
    cdef i64 sent
    cdef i64[::1] words

    cpdef i64 entropy(self, i64 plane) except -1
    @cython.locals(gained_bytes=i64)
    cpdef object acknowledged(
        self, i64 size_bytes, bint marked, i64 entropy, i64 round_trip_ps, i64 in_flight_bytes, i64 now_ps
    )
    cpdef object timed_out(self, i64 size_bytes, bint silent, i64 entropy, i64 in_flight_bytes, i64 now_ps)
    cdef object _resize(self, i64 change_bytes)
    cpdef i64 lead(self, i64 plane) except? -1
