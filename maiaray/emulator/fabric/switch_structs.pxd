from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address

cdef struct LaneFields:
    Address oldest, newest
    i64 queued_bytes, held_bytes

ctypedef LaneFields* PriorityLane
