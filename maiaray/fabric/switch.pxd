cimport cython
from maiaray.fabric.network cimport Network, Node, Port
from maiaray.fabric.packets cimport Packet
from maiaray.sim.chance cimport scramble
from maiaray.sim.clock cimport i64

cdef i64 _DATA, _PAUSE, _RESUME, _WAKE

@cython.final
cdef class Queue:
    cdef Port port
    cdef list[Packet] oldest, newest
    cdef i64[8] queued_bytes, held_bytes
    cdef readonly i64 index, waiting, pausing, total_bytes, most_bytes, marks, drops
    cdef readonly double waited_byte_ps
    cdef bint waking

    cdef object append(self, Packet packet, i64 size_bytes)
    @cython.locals(priority=i64)
    cdef Packet pop(self)

cdef class Switch(Node):
    cdef list cables
    cdef list[Queue] by_position, queues
    cdef i64 first_chip, chips_each, chips, down, parallel, stream
    cdef i64 buffer_bytes, pause_bytes, mark_bytes

    cdef object arrive(self, Packet packet)
    cdef object handle(self, i64 kind, i64 number)
    cdef object resume(self, Port port)
    @cython.locals(cables=list, position=i64)
    cdef Queue _route(self, Packet packet)
    cdef Queue _queue(self, Port port)
    cdef object _hold(self, Queue queue, Packet packet)
    cdef object _serve(self, Queue queue)
    cdef object _release(self, Queue queue, Packet packet)
    cdef object _pause(self, Queue inlet, i64 priority, i64 kind)
    cdef object _drop(self, Packet packet)
