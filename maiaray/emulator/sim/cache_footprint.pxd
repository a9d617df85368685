cimport cython
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address, list_items, prefetch

cdef i64 _MOST_SPANS, _MOST_LINES

@cython.final
@cython.no_gc
cdef class Footprint:
    cdef i64 _count, _lines
    cdef size_t[96] _spans  # _MOST_SPANS

    @cython.locals(first=size_t, lines=size_t, at=i64)
    cdef void add(self, Address start, size_t size_bytes) noexcept
    cdef object add_object(self, thing)
    @cython.locals(at=i64)
    cdef bint fetch(self) noexcept
