cimport cython
from maiaray.chip.control cimport ControlProcessor, EngineQueue
from maiaray.chip.registers cimport Registers
from maiaray.chip.rows cimport Row, Slot
from maiaray.sim.bandwidth cimport Route
from maiaray.sim.clock cimport i64
from maiaray.sim.events cimport EventQueue, Handler, event_order

cdef i64 _WAKE, _FINISH, _FIRST_SIGNAL, _BURST, _MOVE, _RECEIVE, _NO_THRESHOLD, _PLACE_BITS
cdef i64 _QUEUE_LINES, _SLOT_LINES

cdef class Sequencer(Handler):
    cdef readonly i64 chip
    cdef readonly EventQueue events
    cdef readonly object interconnect, listing
    cdef i64 handler, order, queue_depth, signals_due
    cdef bint takes_contested
    cdef list[Slot] slots
    cdef Slot spare
    cdef readonly list[ControlProcessor] processors
    cdef readonly list[EngineQueue] queues
    cdef readonly i64[::1] counts
    cdef i64[::1] first_waiter, last_waiter, least_threshold

    cpdef object install(self, listing)
    cdef object clear(self)
    cdef object at(self, i64 time_ps, i64 index, i64 kind)
    cdef void preview(self, i64 argument) noexcept
    cdef object fire(self, i64 argument)
    cdef object issue(self, ControlProcessor processor)
    cdef object enqueue(self, ControlProcessor processor, Row row, EngineQueue queue)
    cdef Route route(self, EngineQueue queue, Row row)
    cdef object advance(self, EngineQueue queue)
    cdef object park(self, EngineQueue queue, i64 semaphore, i64 threshold)
    cdef object finish(self, EngineQueue queue, Slot finished)
    @cython.locals(semaphore=i64, count=i64)
    cdef object signal(self, Slot slot, i64 which)
    cdef object increment(self, i64 semaphore, i64 amount, i64 signaller)
    cdef Slot take(self, Row row)
    cdef object recycle(self, Slot slot)
    cdef object export_signal(self, i64 peer, i64 semaphore, i64 amount)
    cdef object copy_next(self, EngineQueue queue, Slot slot)
    cdef object refuse(self, ControlProcessor processor)
    cdef object prepare(self, Slot slot, ControlProcessor processor)
    cdef object launch(self, EngineQueue queue, Slot slot)
    cdef object burst(self, EngineQueue queue, Slot slot)
    cdef object retire(self, EngineQueue queue, Slot slot)
