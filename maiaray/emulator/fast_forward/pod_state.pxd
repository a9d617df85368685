cimport cython
from maiaray.emulator.chip.engines cimport Chip
from maiaray.emulator.fabric.flows cimport Connection, Flow, PortGroup
from maiaray.emulator.fabric.network cimport FabricNode, PacketNetwork, Port
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.fabric.parallel_links cimport ParallelLinks
from maiaray.emulator.fabric.switch cimport PortQueue, Switch
from maiaray.emulator.fabric.transfers cimport MessageStream, NicTransfer
from maiaray.emulator.fabric.transport cimport Nic
from maiaray.emulator.fast_forward.chip_state cimport ChipWalk
from maiaray.emulator.fast_forward.stand_ins cimport Follower
from maiaray.emulator.fast_forward.walk cimport StateWalk
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.event_struct cimport Event
from maiaray.emulator.sim.pointers cimport Address

cdef i64 _ARRIVE, _WAKE, _DATA, _ADDRESS, _NEVER_PS, _SOURCE_SPAN

@cython.final
cdef class PodWalk:
    cdef StateWalk walk
    cdef PacketNetwork network
    cdef readonly ChipWalk chips
    cdef i64 _channels
    cdef bint _is_grouped
    cdef dict _order_steps, _message_steps

    @cython.locals(nic=Nic)
    cpdef object visit(self, list chips, dict outlines)
    @cython.locals(nic=Nic, stream=MessageStream)
    cdef object _visit_counters(self, FabricNode node)
    cdef i64 _visit_counter(self, i64 order) except -1
    cdef i64 _visit_messages(self, i64 count, tuple key) except -1
    cdef i64 _order(self, i64 order, bint moves) except -1
    cdef i64 _message_step(self, i64 sender, i64 receiver, i64 message) except -1
    cdef object _visit_events(self, FabricNode node)
    @cython.locals(stream=MessageStream)
    cdef object _visit_nic(self, Nic nic)
    @cython.locals(level=i64, flow=Flow)
    cdef object _visit_group(self, PortGroup group)
    cdef object _visit_connection(self, Connection connection)
    @cython.locals(moves=bint)
    cdef object _visit_flow(self, Flow flow)
    cdef object _visit_list(self, NicTransfer transfer)
    cdef i64 _visit_name(self, NicTransfer transfer) except -1
    @cython.locals(transfer=NicTransfer, channels=i64, moves=bint)
    cdef object _visit_transfers(self)
    cdef object _visit_entry(self, NicTransfer transfer, bint moves)
    cdef object _visit_packet(self, Packet packet)
    cdef object _visit_port(self, Port port)
    @cython.locals(packet=Packet)
    cdef object _visit_port_queue(self, PortQueue queue)
    @cython.locals(link=i64)
    cdef object _visit_links(self, ParallelLinks links, bint is_queued)
    cdef i64 _visit_free(self, i64 free_ps, bint is_queued) except -1
