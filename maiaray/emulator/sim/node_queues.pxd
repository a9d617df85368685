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
    cdef i64 _window_ps, _tiers
    cdef i64[::1] _own_ps, _firsts, _first_groups, _heights_ps
    cdef list _unawaiting
    cdef list[Footprint] _footprints

    cpdef object restart(self, i64 now_ps)
    cpdef i64 next_ps(self) except -1
    @cython.locals(fired=i64)
    cpdef bint run(self, i64 most_events) except -1
    @cython.final
    cdef inline i64 _due_ps(self, i64 first, i64 end) except -1
    @cython.locals(end_ps=i64, sends_ps=i64, other=i64, neighbour=i64)
    cdef i64 _safe_ps(self, i64 tier) except -1
    @cython.locals(fired=i64, group=i64, waiting=i64)
    cdef i64 _run_tier(self, i64 tier, i64 end_ps) except -1
    @cython.locals(fired=i64, node=i64)
    cdef i64 _run_group(self, i64 group, i64 end_ps, i64 window_ps) except -1
    @cython.locals(node=i64)
    cdef int _warm(self, i64 first, i64 end, i64 end_ps) except -1
    @cython.locals(node=i64)
    cdef i64 _run_ahead(self, i64 most_events) except -1
