cimport cython
from maiaray.emulator.fabric.congestion cimport Congestion
from maiaray.emulator.fabric.network cimport Port
from maiaray.emulator.fabric.transfers cimport Transfer
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address

cdef i64 _NEVER_PS, _RANKS

cdef class Connection
cdef class Flow
cdef class Outlet

@cython.final
cdef class Connection:
    cdef readonly i64 peer, priority, path, guest, spill_bytes, silences, silent_ps, heard_ps
    cdef Transfer oldest, newest
    cdef Flow direct, switched, first, second

    cdef object append(self, Transfer send)
    cdef object remove_oldest(self, Transfer send)

@cython.final
cdef class Flow:
    cdef Connection connection
    cdef Outlet outlet
    cdef Congestion congestion
    cdef bint windowed, listed, timed
    cdef i64 index, in_flight_bytes, round_trip_ps, heard_ps, sampled_ps, entropy
    cdef Flow later
    cdef object unanswered, retries

    cdef bint has_room(self) except -1

@cython.final
cdef class Outlet:
    cdef readonly list[Port] ports
    cdef readonly bint switched
    cdef i64 index, ports_per_plane, turn, control_turn, wake_ps, waiting
    cdef Address[32] _ends

    cdef Flow first(self, i64 rank)
    cdef object append(self, Flow flow, i64 rank)
    cdef object remove(self, Flow flow, Flow before, i64 rank)
