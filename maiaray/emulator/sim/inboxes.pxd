cimport cython
from maiaray.emulator.sim.arena cimport Arena
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.events cimport EventQueue, Handler
from maiaray.emulator.sim.event_struct cimport Event, EventFields, earlier, fill, precedes, sort
from maiaray.emulator.sim.pointers cimport Address, prefetch

cdef i64 _NEVER_PS, _FEW, _MOVES_EACH, _AHEAD

ctypedef i64* Numbers
ctypedef Event* Events

@cython.final
cdef class Inboxes:
    cdef Arena _arena
    cdef Numbers first_ps, _counts, _capacities, _buckets
    cdef Events _events
    cdef Event _due, _sorted
    cdef i64 _room

    cdef int post(self, i64 node, i64 time_ps, i64 order, Address handler, i64 argument) except -1
    cdef void clear(self, i64 node) noexcept
    cdef object empty_into(self, i64 node, EventQueue queue)
    cdef void fetch(self, i64 node) noexcept
    cdef void preview(self, i64 node, i64 end_ps, bint deeply) noexcept
    @cython.locals(fired=i64, at=i64)
    cdef i64 run(self, i64 node, EventQueue queue, i64 end_ps, i64 far_ps) except -1
    @cython.locals(count=i64, kept=i64)
    cdef i64 _take_due(self, i64 node, EventQueue queue, i64 end_ps, i64 far_ps) except -1
    @cython.locals(shift=i64, buckets=i64, total=i64)
    cdef void _spread(self, i64 count, i64 first_ps, i64 end_ps) noexcept
    cdef object _grow(self, i64 node)

@cython.locals(moves=i64, at=i64, hole=i64, event=EventFields)
cdef void _finish_sorting(Event events, i64 count) noexcept
