cimport cython
from maiaray.sim.clock cimport i64

cdef i64 _NEVER_PS, _SOURCE_LIMIT, _COUNTER_LIMIT, _RING_WORDS

cpdef i64 event_order(i64 phase, i64 source, i64 counter) except? -1

cdef class Handler:
    cdef object fire(self, i64 argument)
    cdef void preview(self, i64 argument) noexcept

@cython.final
cdef class EventQueue:
    cdef public i64 now_ps, horizon_ps
    cdef list[Handler] _handlers
    cdef i64[::1] _heap, _ring
    cdef i64 _end, _head, _tail
    cdef bint _vacant

    cpdef i64 register(self, Handler handler) except -1
    cpdef object restart(self, i64 now_ps)
    cpdef i64 next_ps(self) except -1
    cpdef object stop_before(self, i64 time_ps)
    cpdef object schedule(self, i64 time_ps, i64 order, i64 handler, i64 argument)
    @cython.locals(in_order=bint, valid=bint)
    cpdef object schedule_soon(self, i64 time_ps, i64 order, i64 handler, i64 argument)
    cpdef bint run(self, i64 most_events) except -1
    @cython.locals(at=i64)
    cdef object preview(self, i64 end_ps)
    @cython.locals(fired=i64)
    cpdef i64 run_window(self, i64 end_ps) except -1
    cdef object _fire_next(self)
    cdef void _fill_root(self) noexcept
    cdef i64 _sink(self, i64 time_ps, i64 order) noexcept
    cdef i64 _rise(self, i64 time_ps, i64 order) noexcept
    @cython.locals(tied=bint)
    cdef bint _precedes(self, i64 time_ps, i64 order, i64 at) noexcept
    cdef void _move(self, i64 source, i64 target) noexcept
