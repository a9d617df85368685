cimport cython
from maiaray.sim.clock cimport i64

@cython.final
cdef class Packet:
    cdef readonly i64 kind, source, target, serial, arrival_ps, message, offset_bytes, size_bytes
    cdef public bytes payload
