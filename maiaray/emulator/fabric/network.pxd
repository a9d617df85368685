cimport cython
from maiaray.emulator.fabric.outbox cimport Outbox, load
from maiaray.emulator.fabric.packet_struct cimport PacketRecord, RecordFields, first_record
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.fabric.transfers cimport NicTransfer
from maiaray.emulator.sim.event_scheduler cimport EventScheduler
from maiaray.emulator.sim.random_hash cimport scramble
from maiaray.emulator.sim.clock cimport duration_ps, i64
from maiaray.emulator.sim.events cimport EventQueue, Handler, event_order
from maiaray.emulator.sim.huge_pages cimport HugePages
from maiaray.emulator.sim.inboxes cimport Inboxes
from maiaray.emulator.sim.pointers cimport Address, prefetch
from maiaray.emulator.sim.resource_structs cimport Resource, ResourceFields, book
from maiaray.emulator.sim.node_queues cimport NodeQueues
from maiaray.emulator.trace.records cimport Recorder

cdef i64 _ARRIVE, _FIRST_TIMER, _DATA, _ADDRESS, _PAUSE, _RESUME, _NEVER_PS, _HOT_PORT_BYTES

cdef class Port
cdef class FabricNode

@cython.final
cdef class PacketNetwork:
    cdef readonly object plan, routes
    cdef readonly dict owners, nodes, queue_indices
    cdef readonly dict[object, Port] ports
    cdef readonly i64 own, seed, link_latency_ps, header_bytes, payload_bytes, pending
    cdef readonly i64 crossing_ps, onward_ps
    cdef readonly EventScheduler scheduler
    cdef Inboxes inboxes
    cdef readonly Recorder recorder
    cdef i64[::1] chips
    cdef readonly bint lossy
    cdef public bint awaits
    cdef list packets
    cdef Address spare
    cdef list[NicTransfer] transfers
    cdef list[NicTransfer] spare_transfers
    cdef readonly list timers_ps
    cdef readonly dict outboxes
    cdef dict _interconnects
    cdef HugePages pages

    cpdef Port port(self, cable)
    @cython.locals(packet=Packet)
    cdef Packet take(self)
    cdef int recycle(self, Packet packet) except -1
    cdef NicTransfer new_transfer(self)
    cdef int release(self, NicTransfer transfer) except -1
    cdef inline i64 wire_bytes(self, Packet packet) except -1
    @cython.locals(outbox=Outbox)
    cdef int export(self, i64 partition, Packet packet) except -1
    @cython.locals(at=size_t)
    cpdef object admit(self, bytes records, list payloads)
    cdef int _admit(self, Packet packet) except -1

cdef class FabricNode(Handler):
    cdef readonly PacketNetwork network
    cdef readonly EventQueue events
    cdef readonly i64 number
    cdef i64 queue_index, order, packet_order

    @cython.final
    cdef int at(self, i64 time_ps, i64 number, i64 kind) except -1
    @cython.final
    cdef int schedule(self, i64 time_ps, i64 order, i64 number, i64 kind) except -1
    cdef int deliver(self, Packet packet) except -1
    @cython.final
    cdef int require_future(self, i64 time_ps) except -1
    @cython.locals(port=Port, packet=Packet)
    cdef int fire(self, i64 argument) except -1
    cdef int handle(self, i64 kind, i64 number) except -1
    cdef int arrive(self, Packet packet) except -1
    cdef object resume(self, Port port)

# In order of use, since a pod's ports outgrow the cache.
@cython.final
cdef class Port:
    cdef PacketNetwork network
    cdef FabricNode node
    cdef readonly object queue
    cdef Address far, far_node
    cdef Resource line
    cdef readonly i64 paused, received_bytes, packets, link_latency_ps, packet_ps, header_ps
    cdef readonly i64 far_cable, far_inbox, width, packet_bytes, link_bytes_per_s
    cdef readonly bint loops_back, has_faults
    cdef ResourceFields _line
    cdef list faults
    cdef readonly i64 cable, far_owner, stream, paused_since_ps, paused_ps, pauses
    cdef readonly i64 lost_packets, lost_bytes

    cdef bint has_room(self, i64 now_ps) except -1
    cdef i64 send_data(self, Packet packet, i64 ready_ps, i64 lag_ps) except -1
    cdef int send_control(self, Packet packet, i64 ready_ps) except -1
    cdef object set_paused(self, i64 priority, bint paused)
    cdef object receive(self, Packet packet)
    cdef inline int _transmit(self, Packet packet, i64 size_bytes, i64 leaves_ps, i64 head_ps, i64 tail_ps) except -1
    cdef int _hand_over(self, Packet packet) except -1
    @cython.locals(total_ps=i64, start_ps=i64, end_ps=i64, loss=i64, delay_ps=i64)
    cdef i64 _delay_ps(self, i64 leaves_ps) except? -1
    cdef object _record(self, Packet packet, i64 size_bytes, i64 leaves_ps, bint lost)

cdef i64 _address_of(Packet packet) noexcept
