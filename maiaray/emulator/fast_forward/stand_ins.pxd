cimport cython
from maiaray.emulator.chip.engines cimport Chip, NetworkPort
from maiaray.emulator.chip.state_structs cimport QueueEntry
from maiaray.emulator.fabric.transport cimport Nic, NicPort
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address

cdef i64 _POST, _CARRY, _CONTEND, _COMPLETE

cdef class StandIn(Chip):
    cdef Nic nic

cdef class Follower(StandIn):
    cdef dict _peers
    cdef readonly object expected
    cdef readonly tuple surprise

    @cython.locals(meeting=tuple)
    cdef object expect_post(self, QueueEntry original, i64 time_ps, i64 way)
    @cython.locals(way=i64, address=size_t)
    cdef int fire(self, i64 argument) except -1
    cdef i64 carry(self, QueueEntry entry, i64 size_bytes) except -1
    cdef int contend(self, QueueEntry entry, i64 change) except -1
    cdef int complete(self, QueueEntry entry, i64 at_ps) except -1
    @cython.locals(meeting=tuple)
    cdef i64 _answer(self, i64 kind, QueueEntry entry, i64 amount) except -1
    cdef object _await_post(self)

cdef class Leader(StandIn):
    cdef readonly list[Follower] followers
    cdef NetworkPort _own_port

    cdef int post(self, QueueEntry entry, i64 channel, bint sending) except -1
    cdef i64 carry(self, QueueEntry entry, i64 size_bytes) except -1
    cdef int contend(self, QueueEntry entry, i64 change) except -1
    cdef int complete(self, QueueEntry entry, i64 at_ps) except -1
    cpdef object hand_back(self)
    @cython.locals(logged=tuple)
    cdef i64 _log(self, i64 kind, QueueEntry entry, i64 amount, i64 answer) except -1

cdef class _SharedPort(NetworkPort):
    cdef Leader leader

    cdef int post(self, QueueEntry entry, i64 channel, bint sending) except -1
