cimport cython
from maiaray.emulator.chip.engines cimport Chip
from maiaray.emulator.chip.microcode_structs cimport RECEIVE, SEND, CodeRow, RowFields
from maiaray.emulator.chip.state_structs cimport BURST, FINISH, WAKE, QueueState, Processor, QueueEntry
from maiaray.emulator.fabric.transport cimport NicPort, Nic
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address

cdef i64 _FIRST_ORDER, _ORDERS_EACH

cdef class ReplayContext(Chip):
    cdef NicPort nic_port
    cdef object ended, members
    cdef i64 node

    cdef int fire(self, i64 argument) except -1
    cdef int prepare(self, QueueEntry entry, Processor processor) except -1
    cdef int retire(self, QueueState queue, QueueEntry entry) except -1

cdef class MessageContext(ReplayContext):
    cdef object woken
    cdef i64 hbm_place
    cdef CodeRow rows

    cpdef object post(self, i64 node, bint sending, i64 peer, i64 channel, i64 size_bytes, i64 priority)
    cpdef object end_at(self, i64 time_ps, i64 node)
    cpdef object wake_at(self, i64 time_ps, i64 node)
    cdef int fire(self, i64 argument) except -1
