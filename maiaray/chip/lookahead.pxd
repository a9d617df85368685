cimport cython
from libc.string cimport memcpy
from maiaray.chip.rows cimport MOVE, RECEIVE, SEND
from maiaray.chip.sequencer cimport Sequencer, append
from maiaray.chip.state cimport FINISH, FIRST_SIGNAL, SECOND_SIGNAL, EngineQueue, Processor, Slot
from maiaray.sim.clock cimport duration_ps, i64
from maiaray.sim.events cimport EventQueue
from maiaray.sim.pointers cimport Address

cdef i64 _MOST_EVENTS

cdef class Lookahead(Sequencer):
    cdef Sequencer real
    cdef readonly i64 send_ps, receive_ps

    cdef object _copy_state(self, i64 from_ps)
    cdef object _copy_queue(self, EngineQueue queue, EngineQueue real, i64 from_ps)
    cdef Slot _copy(self, Slot original) except NULL
    cdef object _move(self, EngineQueue queue, Slot slot, i64 from_ps, i64 size_bytes)
    cdef object _give_up(self)
    cdef object export_signal(self, i64 peer, i64 semaphore, i64 amount)
    cdef int copy_next(self, EngineQueue queue, Slot slot) except -1
    cdef object refuse(self, Processor processor)
    cdef int launch(self, EngineQueue queue, Slot slot) except -1
    cdef int retire(self, EngineQueue queue, Slot slot) except -1
