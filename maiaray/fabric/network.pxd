cimport cython
from maiaray.fabric.packets cimport Packet
from maiaray.fabric.transfers cimport Transfer
from maiaray.sim.agenda cimport Agenda
from maiaray.sim.bandwidth cimport Resource
from maiaray.sim.chance cimport scramble
from maiaray.sim.clock cimport duration_ps, i64
from maiaray.sim.events cimport EventQueue, Handler, event_order
from maiaray.trace.records cimport Recorder

cdef i64 _ARRIVE, _FIRST_TIMER, _PACKET_LINES, _DATA, _PAUSE, _RESUME, _NEVER_PS

cdef class Port
cdef class Node

@cython.final
cdef class Network:
    cdef readonly object plan, routes
    cdef readonly dict owners, nodes
    cdef readonly dict[object, Port] ports
    cdef readonly i64 own, seed, flight_ps, header_bytes, payload_bytes, pending
    cdef readonly Agenda agenda
    cdef readonly Recorder recorder
    cdef i64[::1] chips
    cdef readonly bint lossy
    cdef public bint awaits
    cdef list[Packet] packets
    cdef list[Packet] spare
    cdef list[Transfer] transfers
    cdef list[Transfer] spare_transfers
    cdef readonly list timers_ps
    cdef readonly list outboxes
    cdef list first_arrivals_ps

    cpdef Port port(self, cable)
    cdef Packet take(self)
    cdef object recycle(self, Packet packet)
    cdef Transfer new_transfer(self)
    cdef object release(self, Transfer transfer)
    cdef i64 wire_bytes(self, Packet packet) except -1
    cdef object export(self, i64 partition, Packet packet)

cdef class Node(Handler):
    cdef readonly Network network
    cdef readonly EventQueue events
    cdef readonly i64 number
    cdef i64 place, handler, order, packet_order

    cdef object at(self, i64 time_ps, i64 number, i64 kind)
    cdef object schedule(self, i64 time_ps, i64 order, i64 number, i64 kind)
    cdef object deliver(self, Packet packet)
    cdef object require_future(self, i64 time_ps)
    cdef void preview(self, i64 argument) noexcept
    @cython.locals(port=Port)
    cdef object fire(self, i64 argument)
    cdef object handle(self, i64 kind, i64 number)
    cdef object arrive(self, Packet packet)
    cdef object resume(self, Port port)

@cython.final
cdef class Port:
    cdef Network network
    cdef Node node
    cdef Port far
    cdef readonly Resource line
    cdef readonly object queue
    cdef list faults
    cdef readonly bint loops_back
    cdef readonly i64 cable, far_cable, far_owner, width, link_bytes_per_s, flight_ps, stream
    cdef readonly i64 packet_bytes, packet_ps, header_ps, paused, paused_since_ps, paused_ps, pauses
    cdef readonly i64 packets, lost_packets, lost_bytes, received_bytes

    cdef bint has_room(self, i64 now_ps) except -1
    cdef i64 send_data(self, Packet packet, i64 ready_ps, i64 lag_ps) except -1
    cdef object send_control(self, Packet packet, i64 ready_ps)
    cdef object set_paused(self, i64 priority, bint paused)
    cdef object receive(self, Packet packet)
    cdef object _fly(self, Packet packet, i64 size_bytes, i64 leaves_ps, i64 head_ps, i64 tail_ps)
    @cython.locals(total_ps=i64, start_ps=i64, end_ps=i64, loss=i64, delay_ps=i64)
    cdef i64 _delay_ps(self, i64 leaves_ps) except? -1
    cdef object _record(self, Packet packet, i64 size_bytes, i64 leaves_ps, bint lost)
