from maiaray.chip.control cimport ControlProcessor, EngineQueue
from maiaray.chip.rows cimport Slot
from maiaray.chip.sequencer cimport Sequencer
from maiaray.sim.clock cimport duration_ps, i64

cdef i64 _MOVE, _SEND, _RECEIVE, _FINISH, _FIRST_SIGNAL, _MOST_EVENTS

cdef class Lookahead(Sequencer):
    cdef Sequencer real
    cdef readonly i64 send_ps, receive_ps

    cdef object _copy_state(self, i64 from_ps)
    cdef object _copy_queue(self, EngineQueue queue, EngineQueue real, i64 from_ps)
    cdef Slot _copy(self, Slot original)
    cdef object _move(self, EngineQueue queue, Slot slot, i64 from_ps, i64 size_bytes)
    cdef object _give_up(self)
    cdef object export_signal(self, i64 peer, i64 semaphore, i64 amount)
    cdef object copy_next(self, EngineQueue queue, Slot slot)
    cdef object refuse(self, ControlProcessor processor)
    cdef object launch(self, EngineQueue queue, Slot slot)
    cdef object retire(self, EngineQueue queue, Slot slot)
