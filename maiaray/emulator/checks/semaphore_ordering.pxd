cimport cython
from maiaray.emulator.checks.vector_clocks cimport Clocks
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class SemaphoreOrdering:
    cdef readonly i64 entries
    cdef readonly i64[::1] instruction
    cdef i64[::1] entry_at, first_claim
    cdef i64[::1] _tick, _shortfall, _sum, _lane, _later, _taken
    cdef i64[::1] _first_entry, _slot, _first_lane, _first_waiting_lane, _end_lane
    cdef i64[::1] _first_mark, _doubted, _marks, _claims, _later_by_claim
    cdef i64 _rounds
    cdef Clocks _clocks

    cdef object _claim_all(self, i64[::1] chip, i64[::1] start_ps, i64[::1] end_ps)
    cdef i64 claimed(self, i64 wait, i64 claim) except -2
    cdef object begin_round(self, Clocks clocks)
    @cython.locals(first=i64, low=i64, high=i64, middle=i64, known=i64)
    cdef object see_wait(self, i64 wait, i64 clock)
    cdef object see_signal(self, i64 signal, i64 clock)
    @cython.locals(low=i64, high=i64, middle=i64)
    cpdef bint end_round(self) except -1
    cdef bint _needs(self, i64 wait, i64 claim, i64 signal) except -1
    cdef i64 _claimed_lane(self, i64 wait, i64 claim) except -1
    cdef bint _is_doubted(self, i64 lane) except -1
