cimport cython
from maiaray.emulator.fabric.congestion cimport Congestion
from maiaray.emulator.fabric.flows cimport Connection, Flow, PortGroup
from maiaray.emulator.fabric.transfers cimport NicTransfer
from maiaray.emulator.fabric.network cimport PacketNetwork, FabricNode, Port
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address
from maiaray.emulator.sim.resource_structs cimport carry_ps

cdef i64 _DATA, _WAKE, _NEVER_PS, _TRAINS_PER_WINDOW, _TRAINS_PER_REST, _ANY_PATH, _SWITCHED_PATH
cdef i64 _TRAINS_PER_MESSAGE, _MOST_PASSED, _CROWD, _FEW_ROUNDS, _FEW_CHIPS, _SHORT_TRAIN
cdef i64 _EVEN, _ANY_LINK, _FIRST_LINK

cdef class Egress(FabricNode):
    cdef readonly i64 rank, sent_bytes, data_packets, background_bytes
    cdef public i64 background_channel
    cdef bint trains_collide, straddles_racks
    cdef readonly object slowdown
    cdef public object scheme
    cdef i64 payload_bytes, train_packets, tray_chips, first_in_tray
    cdef readonly list[PortGroup] port_groups
    cdef list[PortGroup] direct_groups
    cdef dict[object, Connection] connections
    cdef list linked
    cdef list[Flow] flows
    cdef PortGroup switched_group

    @cython.final
    cdef PortGroup group(self, i64 peer, bint switched)
    @cython.locals(connection=Connection)
    cdef Connection connection(self, i64 peer, i64 priority, i64 path, i64 replay_channel)
    @cython.final
    cdef bint is_open(self, i64 peer, PortGroup group, Port port) except -1
    @cython.final
    cdef object send_control(self, Packet packet, bint switched, i64 ready_ps)
    @cython.final
    cdef object send_ready(self, Connection connection)
    cdef object resume(self, Port port)
    @cython.final
    cdef object wake(self, i64 index)
    @cython.locals(passed=i64)
    @cython.final
    cdef object pump(self, PortGroup group)
    @cython.locals(took_ps=i64, start_ps=i64, is_last=bint)
    @cython.final
    cdef object write(self, Flow flow, i64 position, NicTransfer send, i64 first, i64 count)
    cdef object retry(self, Flow flow, i64 position)
    cdef object track(self, Flow flow, NicTransfer send, i64 first)
    cdef object all_written(self, NicTransfer send)
    @cython.locals(now_ps=i64, full=i64, link=i64)
    @cython.final
    cdef i64 _spread(self, PortGroup group, Port port, NicTransfer send, i64 count) except -1
    @cython.locals(other=Flow, send=NicTransfer, ahead=i64, left=i64, start_ps=i64)
    @cython.final
    cdef i64 _last_turn_ps(self, Flow flow, Port port, i64 count, i64 read_ps) except -1
    @cython.locals(level=i64, flow=Flow)
    @cython.final
    cdef bint _serve(self, PortGroup group, i64 position) except -1
    @cython.locals(best=Flow, before_best=Flow, before=Flow, flow=Flow, least=i64, tried=i64)
    @cython.final
    cdef Flow _pick(self, PortGroup group, i64 position, i64 level)
    @cython.final
    cdef object _take_turn(self, Flow flow, i64 position)
    @cython.final
    cdef object _write_next(self, Flow flow, i64 position)
    @cython.locals(most=i64)
    @cython.final
    cdef i64 _shortened(self, Flow flow, NicTransfer send, i64 count, i64 width) except -1
    @cython.locals(other=Flow, count=i64)
    @cython.final
    cdef bint _is_crowded(self, Flow flow) except -1
    @cython.final
    cdef bint _enlist(self, Flow flow) except -1
    @cython.final
    cdef bint _wants(self, Flow flow) except -1
    @cython.final
    cdef bint _is_usable(self, Flow flow) except -1
    @cython.final
    cdef object _wake_at(self, PortGroup group, i64 time_ps)
    cdef PortGroup _new_group(self, list cables, bint switched)
    @cython.locals(congestion=Congestion)
    cdef Flow _new_flow(self, Connection connection, PortGroup group)
