cimport cython
from maiaray.sim.clock cimport i64
from maiaray.sim.events cimport EventQueue

cdef i64 _NEVER_PS

@cython.final
cdef class Agenda:
    cdef readonly i64 window_ps, now_ps, horizon_ps
    cdef readonly bint shared
    cdef readonly list[EventQueue] queues
    cdef i64[::1] due_ps

    cpdef object restart(self, i64 now_ps)
    @cython.locals(next_ps=i64)
    cpdef i64 next_ps(self) except -1
    cpdef object lift_horizon(self)
    cpdef object stop_before(self, i64 time_ps)
    @cython.locals(fired=i64, waiting=i64)
    cpdef bint run(self, i64 most_events) except -1
    cdef i64 _run_window(self, i64 place, i64 end_ps) except -1
