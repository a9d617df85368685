cimport cython
from maiaray.emulator.fabric.congestion cimport Congestion
from maiaray.emulator.fabric.network cimport Port
from maiaray.emulator.fabric.transfers cimport NicTransfer
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address

cdef i64 _NEVER_PS, _LEVELS

cdef class Connection
cdef class Flow
cdef class PortGroup

@cython.final
cdef class Connection:
    cdef readonly i64 peer, priority, path, replay_channel, spill_bytes, silences, silent_ps, heard_ps
    cdef NicTransfer oldest, newest
    cdef Flow direct, switched, first, second

    cdef object append(self, NicTransfer send)
    cdef object remove_oldest(self, NicTransfer send)

@cython.final
cdef class Flow:
    cdef Connection connection
    cdef PortGroup group
    cdef Congestion congestion
    cdef bint windowed, listed, timed
    cdef i64 index, in_flight_bytes, round_trip_ps, heard_ps, sampled_ps, entropy
    cdef Flow later
    cdef object unanswered, retries

    cdef bint has_room(self) except -1

@cython.final
cdef class PortGroup:
    cdef readonly list[Port] ports
    cdef readonly bint switched
    cdef i64 index, ports_per_plane, turn, control_turn, wake_ps, waiting, links_used, idle_ps
    cdef Address[32] _ends

    cdef Flow first(self, i64 level)
    cdef object append(self, Flow flow, i64 level)
    cdef object remove(self, Flow flow, Flow before, i64 level)
