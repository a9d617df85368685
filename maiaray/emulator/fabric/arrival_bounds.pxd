cimport cython
from maiaray.emulator.sim.clock cimport i64

cdef i64 _NEVER_PS

@cython.final
cdef class ArrivalBounds:
    cdef readonly i64[::1] owners
    cdef readonly i64 own, link_latency_ps, startup_ps
    cdef i64[::1] active_ps, send_ps, receive_ps
    cdef public dict open_sends

    cpdef object learn(self, i64 partition, i64 active_ps, i64 send_ps, i64 receive_ps)
    cpdef bint is_remote(self, i64 chip) except -1
    cdef i64 address_ps(self, i64 peer) except -1
    @cython.locals(emits_ps=i64)
    cdef i64 data_ps(self, i64 peer, i64 chip, i64 message, i64 addressed_ps) except -1
    cdef i64 acknowledgement_ps(self, i64 peer, i64 delivered_ps) except -1
    cdef i64 _after(self, i64 peer, i64 leaves_ps) except -1
