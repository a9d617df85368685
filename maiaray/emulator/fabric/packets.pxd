cimport cython
from libc.stdint cimport int16_t, int32_t
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address

# Packets in flight outgrow the CPU cache, so this is small, and what a switch reads comes first.
@cython.final
@cython.no_gc
cdef class Packet:
    cdef Address later, inlet
    cdef readonly int32_t source, target, count, entropy
    cdef readonly int16_t kind, priority
    cdef readonly i64 size_bytes, queued_ps, cable, order, arrival_ps, tail_ps
    cdef readonly bint marked, switched
    cdef readonly int32_t sender, receiver, echo
    cdef readonly i64 message, first, sent_ps, landed_ps, received
    cdef public bytes payload

    cdef int address(self, i64 kind, i64 source, i64 target, i64 message) except -1
