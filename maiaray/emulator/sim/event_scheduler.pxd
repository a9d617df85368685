from maiaray.emulator.sim.arena cimport Arena
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.events cimport EventQueue

cdef i64 _NEVER_PS

cdef class EventScheduler:
    cdef readonly i64 now_ps, horizon_ps
    cdef readonly list[EventQueue] queues

    cpdef object restart(self, i64 now_ps)
    cpdef i64 next_ps(self) except -1
    cpdef object lift_horizon(self)
    cpdef object stop_before(self, i64 time_ps)
    cpdef bint run(self, i64 most_events) except -1
