cimport cython
from maiaray.serving.engine.request cimport Request
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class RequestTable:
    cdef readonly object requests, rows, transfer_ns, transfer_bytes
    cdef readonly i64 ended, unserved
    cdef readonly list misses
    cdef public (double, double) targets_ns
    cdef i64[:, ::1] _cells
    cdef i64[::1] _sent_ns, _sent_bytes

    @cython.locals(row=i64, first_ns=i64, made=i64)
    cpdef object close(self, Request request, i64 end_ns, i64 reason)
