from maiaray.sim.clock cimport i64
from maiaray.sim.pointers cimport Address

cdef struct LaneFields:
    Address oldest, newest
    i64 queued_bytes, held_bytes

ctypedef LaneFields* Lane
