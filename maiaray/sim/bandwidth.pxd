cimport cython
from maiaray.sim.clock cimport duration_ps, i64

@cython.final
@cython.no_gc
cdef class Resource:
    cdef readonly i64 free_ps, carried_bytes
    cdef i64 _last_bytes, _last_ps
    cdef public bint outer
    cdef readonly i64 bytes_per_s
    cdef readonly str name
    cdef int[8] contenders

    cpdef object copy_from(self, Resource other)
    cpdef i64 carry_ps(self, i64 size_bytes) except -1
    cpdef i64 book(self, i64 earliest_ps, i64 size_bytes) except -1

@cython.final
@cython.no_gc
cdef class Hop:
    cdef readonly Resource resource
    cdef readonly i64 parts, whole
    cdef readonly bint reshaped
    cdef i64 _last_bytes, _last_share

    cdef i64 share(self, i64 size_bytes) except -1

@cython.final
@cython.no_gc
cdef class Route:
    cdef Resource _reshaped
    cdef tuple _whole, _others
    cdef readonly i64 latency_ps
    cdef public bint to_host, held_outside
    cdef readonly i64 slowest_bytes_per_s
    cdef public i64 outer_latency_ps
    cdef tuple _all

    @cython.locals(resource=Resource, hop=Hop)
    cpdef i64 book(self, i64 earliest_ps, i64 size_bytes, i64 reshaped_bytes) except -1
    @cython.locals(resource=Resource)
    cdef object contend(self, i64 priority, i64 change)
    @cython.locals(resource=Resource)
    cdef i64 yield_until_ps(self, i64 priority) except -1
