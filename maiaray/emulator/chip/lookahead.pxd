cimport cython
from libc.string cimport memcpy
from maiaray.emulator.chip.microcode_structs cimport MOVE, RECEIVE, SEND
from maiaray.emulator.chip.sequencer cimport Sequencer, append
from maiaray.emulator.chip.state_structs cimport FINISH, FIRST_SIGNAL, SECOND_SIGNAL, QueueState, Processor, QueueEntry
from maiaray.emulator.sim.clock cimport duration_ps, i64
from maiaray.emulator.sim.events cimport EventQueue
from maiaray.emulator.sim.pointers cimport Address

cdef i64 _MOST_EVENTS

cdef class Lookahead(Sequencer):
    cdef Sequencer real
    cdef readonly i64 send_ps, receive_ps

    cdef object _copy_state(self, i64 from_ps)
    cdef object _copy_queue(self, QueueState queue, QueueState real, i64 from_ps)
    cdef QueueEntry _copy(self, QueueEntry original) except NULL
    cdef object _move(self, QueueState queue, QueueEntry entry, i64 from_ps, i64 size_bytes)
    cdef object _give_up(self)
    cdef object export_signal(self, i64 peer, i64 semaphore, i64 amount)
    cdef int copy_next(self, QueueState queue, QueueEntry entry) except -1
    cdef object refuse(self, Processor processor)
    cdef int launch(self, QueueState queue, QueueEntry entry) except -1
    cdef int retire(self, QueueState queue, QueueEntry entry) except -1
