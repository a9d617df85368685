cimport cython
from maiaray.chip.control cimport ControlProcessor, EngineQueue
from maiaray.chip.engines cimport Chip
from maiaray.chip.rows cimport Row, Slot
from maiaray.fabric.transport cimport Doorway
from maiaray.sim.clock cimport i64

cdef i64 _FIRST_ORDER, _ORDERS_EACH, _SEND, _RECEIVE, _WAKE

cdef class Guest(Chip):
    cdef Doorway doorway
    cdef object ended, members
    cdef i64 outstanding, node

    cpdef object share_meters(self, Chip host)
    cdef object fire(self, i64 argument)
    cdef object clear(self)
    cdef Slot take(self, Row row)
    cdef object recycle(self, Slot slot)
    cdef object prepare(self, Slot slot, ControlProcessor processor)
    cdef object retire(self, EngineQueue queue, Slot slot)

cdef class Courier(Guest):
    cdef object woken
    cdef i64 hbm_place
    cdef dict rows

    @cython.locals(slot=Slot)
    cpdef object post(self, i64 node, bint sending, i64 peer, i64 channel, i64 size_bytes, i64 priority)
    cdef object fire(self, i64 argument)

@cython.locals(queue=EngineQueue, slot=Slot)
cpdef bint is_at_work(Chip chip) except -1
