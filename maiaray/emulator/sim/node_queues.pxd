cimport cython
from maiaray.emulator.sim.event_scheduler cimport EventScheduler
from maiaray.emulator.sim.arena cimport Arena
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.events cimport EventQueue
from maiaray.emulator.sim.cache_footprint cimport Footprint
from maiaray.emulator.sim.inboxes cimport Inboxes
from maiaray.emulator.sim.pointers cimport Address, prefetch

cdef i64 _NEVER_PS, _MOST_IN_THE_CACHE, _FAR_WINDOWS

cdef class NodeQueues(EventScheduler):
    cdef readonly Inboxes inboxes
    cdef public bint runs_ahead
    cdef public i64 chips_lead_ps, spines_lead_ps
    cdef i64 _window_ps, _rack_ps, _pod_ps, _spines
    cdef i64[::1] _own_ps, _firsts, _first_groups
    cdef list _unawaiting
    cdef list[Footprint] _footprints

    cpdef object restart(self, i64 now_ps)
    cpdef i64 next_ps(self) except -1
    @cython.locals(fired=i64, trays=i64, up_ps=i64, leaves_ps=i64, spines_ps=i64, spines_end_ps=i64)
    cpdef bint run(self, i64 most_events) except -1
    @cython.locals(fired=i64, leaves=i64, end_ps=i64, leaves_run=bint, cold=bint, many=bint)
    cdef i64 _run_rack(self, i64 trays, i64 down_ps) except -1
    @cython.final
    cdef inline i64 _chips_horizon_ps(self) except -1
    @cython.locals(part=i64, due_ps=i64)
    cdef i64 _all_due_ps(self, i64 first_part) except -1
    cdef i64 _part_due_ps(self, i64 part) except -1
    @cython.final
    cdef inline i64 _due_ps(self, i64 first, i64 end) except -1
    @cython.locals(fired=i64, group=i64, waiting=i64)
    cdef i64 _run_part(self, i64 part, i64 end_ps, i64 window_ps, bint cold) except -1
    @cython.locals(fired=i64, node=i64, next_ps=i64, stop_ps=i64)
    cdef i64 _run_group(self, i64 group, i64 end_ps, i64 window_ps, bint cold) except -1
    @cython.locals(node=i64)
    cdef int _warm(self, i64 first, i64 end, i64 end_ps) except -1
    @cython.locals(node=i64)
    cdef i64 _run_ahead(self, i64 most_events) except -1
