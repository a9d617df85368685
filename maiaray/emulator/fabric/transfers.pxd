cimport cython
from libc.stdint cimport int32_t
from maiaray.emulator.chip.engines cimport Chip
from maiaray.emulator.chip.state_structs cimport QueueEntry
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address, prefetch

@cython.final
cdef class NicTransfer:
    cdef QueueEntry entry
    cdef Chip owner
    cdef NicTransfer later
    cdef object connection
    cdef Address route, flow, congestion
    cdef readonly bint sending
    cdef readonly int32_t handle, far_handle, rank, peer, attempts
    cdef readonly i64 message, size_bytes, packets, order
    cdef readonly i64 written, arrived, promised, retransmits
    cdef readonly i64 addressed_ps, ready_ps, delivered_ps, acknowledged_ps, round_trip_ps
    cdef bytes content
    cdef bytearray bitmap

    cpdef object begin(self, i64 rank, i64 peer, bint sending, i64 message)
    cdef int post(self, Chip owner, QueueEntry entry, i64 packets) except -1
    cdef void warm(self) noexcept

@cython.final
cdef class MessageStream:
    cdef i64 key, sends, receives, highest
    cdef object connection
    cdef NicTransfer oldest, newest

    cdef object hold(self, NicTransfer transfer)
    cdef void warm(self) noexcept
    @cython.locals(transfer=NicTransfer)
    cdef NicTransfer find(self, i64 message)
    @cython.locals(before=NicTransfer, current=NicTransfer)
    cdef object remove(self, NicTransfer transfer)
