cimport cython
from maiaray.chip.engines cimport Chip
from maiaray.chip.rows cimport RECEIVE, SEND, Row, RowFields
from maiaray.chip.state cimport BURST, FINISH, WAKE, EngineQueue, Processor, Slot
from maiaray.fabric.transport cimport Doorway, Nic
from maiaray.sim.clock cimport i64
from maiaray.sim.pointers cimport Address

cdef i64 _FIRST_ORDER, _ORDERS_EACH

cdef class Guest(Chip):
    cdef Doorway doorway
    cdef object ended, members
    cdef i64 node

    cdef int fire(self, i64 argument) except -1
    cdef int prepare(self, Slot slot, Processor processor) except -1
    cdef int retire(self, EngineQueue queue, Slot slot) except -1

cdef class Courier(Guest):
    cdef object woken
    cdef i64 hbm_place
    cdef Row rows

    cpdef object post(self, i64 node, bint sending, i64 peer, i64 channel, i64 size_bytes, i64 priority)
    cpdef object end_at(self, i64 time_ps, i64 node)
    cpdef object wake_at(self, i64 time_ps, i64 node)
    cdef int fire(self, i64 argument) except -1
