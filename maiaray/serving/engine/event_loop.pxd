cimport cython
from maiaray.emulator.sim.clock cimport i64

cdef i64 _LATEST_NS

@cython.final
cdef class EventLoop:
    cdef readonly i64 now_ns
    cdef list _actions
    cdef i64[::1] _heap
    cdef i64 _count, _booked
    cdef bint _stopped

    @cython.locals(hole=i64, place=i64)
    cpdef object at(self, i64 time_ns, object action)
    cpdef object run(self, i64 until_ns, i64 most_actions)
    @cython.locals(place=i64, last=i64, hole=i64, child=i64)
    cdef object _pop(self)
    cdef inline bint _is_before(self, i64 one, i64 other) noexcept
    @cython.locals(field=i64)
    cdef inline void _move(self, i64 source, i64 target) noexcept
