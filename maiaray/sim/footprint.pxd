cimport cython
from maiaray.sim.clock cimport i64
from maiaray.sim.pointers cimport Address, prefetch

cdef extern from "Python.h":
    Address list_items "PySequence_Fast_ITEMS"(object items)

cdef enum:
    MOST_SPANS = 96
    MOST_LINES = 256

@cython.final
@cython.no_gc
cdef class Footprint:
    cdef i64 _count, _lines
    cdef size_t[MOST_SPANS] _spans

    @cython.locals(first=size_t, lines=size_t, at=i64)
    cdef void add(self, Address start, size_t size_bytes) noexcept
    cdef object add_object(self, thing)
    @cython.locals(at=i64)
    cdef bint fetch(self) noexcept
