cimport cython
from libc.string cimport memmove
from maiaray.emulator.sim.arena cimport Arena
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.cache_footprint cimport Footprint
from maiaray.emulator.sim.event_struct cimport Event, EventFields, earlier, fill, precedes, sort
from maiaray.emulator.sim.pointers cimport Address

cdef i64 _NEVER_PS, _SOURCE_LIMIT, _COUNTER_LIMIT, _MOST_SOON

cpdef i64 event_order(i64 phase, i64 source, i64 counter) except? -1

cdef class Handler:
    cdef int fire(self, i64 argument) except -1
    cdef void preview(self, i64 argument) noexcept
    cdef void preview_further(self, i64 argument) noexcept
    cdef void warm(self) noexcept

@cython.final
cdef class EventQueue:
    cdef public i64 now_ps, horizon_ps
    cdef Event _heap, _soon
    cdef i64 _size, _capacity, _head, _tail
    cdef i64 awaited
    cdef bint _vacant
    cdef readonly Arena arena
    cdef readonly Footprint footprint
    cdef list[Handler] _handlers

    cpdef object restart(self, i64 now_ps)
    cpdef i64 next_ps(self) noexcept
    cpdef void stop_before(self, i64 time_ps) noexcept
    cpdef int schedule(self, i64 time_ps, i64 order, Handler handler, i64 argument) except -1
    cpdef int schedule_soon(self, i64 time_ps, i64 order, Handler handler, i64 argument) except -1
    cpdef bint run(self, i64 most_events) except -1
    @cython.locals(fired=i64)
    cdef i64 run_before(self, i64 time_ps, i64 order) except -1
    @cython.locals(fired=i64)
    cdef i64 run_unawaited(self, i64 most_events) except -1
    cdef int warm(self, i64 end_ps) except -1
    cdef i64 count(self) noexcept
    cdef Event event(self, i64 number) noexcept
    cdef Event in_order(self) except NULL
    cdef inline bint _fire_before(self, i64 time_ps, i64 order) except -1
    cdef object _refuse(self, i64 time_ps)
    cdef object _grow(self, i64 capacity)
    cdef inline void _fill_root(self) noexcept
    @cython.locals(hole=i64, child=i64, left=i64, right=i64)
    cdef inline Event _sink(self, i64 time_ps, i64 order) noexcept
    cdef inline Event _rise(self, i64 time_ps, i64 order) noexcept
