cimport cython
from maiaray.emulator.fabric.switch_structs cimport PriorityLane, LaneFields
from maiaray.emulator.fabric.network cimport PacketNetwork, FabricNode, Port
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.fabric.parallel_links cimport ParallelLinks
from maiaray.emulator.sim.random_hash cimport scramble
from maiaray.emulator.sim.clock cimport duration_ps, i64
from maiaray.emulator.sim.pointers cimport Address, prefetch

cdef i64 _DATA, _PAUSE, _RESUME, _WAKE, _KIB_NS, _EVEN

@cython.final
cdef class PortQueue:
    cdef Port port
    cdef ParallelLinks links
    cdef readonly i64 waiting, index, pausing, total_bytes, most_bytes, marks, drops
    cdef readonly i64 waited_kib_ns, waited_byte_ps
    cdef bint waking
    cdef LaneFields[8] _lanes

    cdef inline PriorityLane lane(self, i64 priority) except NULL
    cdef int append(self, Packet packet, i64 size_bytes) except -1
    @cython.locals(priority=i64, packet=Packet)
    cdef Packet pop(self)

cdef class Switch(FabricNode):
    cdef list cables
    cdef list[PortQueue] by_position, queues
    cdef i64 first_chip, chips_each, chips, down, parallel, stream
    cdef i64 buffer_bytes, pause_bytes, mark_bytes

    cdef int arrive(self, Packet packet) except -1
    cdef int handle(self, i64 kind, i64 number) except -1
    cdef object resume(self, Port port)
    @cython.locals(cables=list, position=i64)
    @cython.final
    cdef PortQueue _route(self, Packet packet)
    @cython.final
    cdef PortQueue _queue(self, Port port)
    @cython.locals(last_bytes=i64, last_ps=i64, ready_ps=i64, even_ps=i64, backlog_ps=i64)
    @cython.final
    cdef int _forward(self, PortQueue queue, Packet packet) except -1
    @cython.final
    cdef object _hold(self, PortQueue queue, Packet packet)
    @cython.final
    cdef object _serve(self, PortQueue queue)
    @cython.final
    cdef int _release(self, PortQueue queue, Packet packet) except -1
    @cython.final
    cdef object _pause(self, PortQueue inlet, i64 priority, i64 kind)
    @cython.final
    cdef object _drop(self, Packet packet)
