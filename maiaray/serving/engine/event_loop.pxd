cimport cython
from maiaray.emulator.sim.clock cimport i64

cdef i64 _LATEST_NS

@cython.final
cdef class EventLoop:
    cdef readonly i64 now_ns
    cdef list _due
    cdef i64 _booked
    cdef bint _stopped

    cpdef object at(self, i64 time_ns, object action)
    cpdef object run(self, i64 until_ns, i64 most_actions)
