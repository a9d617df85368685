cimport cython
from maiaray.sim.clock cimport duration_ps, i64

@cython.final
cdef class Resource:
    cdef readonly str name
    cdef readonly i64 bytes_per_s, free_ps, carried_bytes
    cdef i64 _last_bytes, _last_ps

    cpdef i64 carry_ps(self, i64 size_bytes) except -1
    cpdef i64 book(self, i64 earliest_ps, i64 size_bytes) except -1

@cython.final
cdef class Route:
    cdef readonly list[Resource] resources
    cdef readonly i64 latency_ps, slowest_bytes_per_s

    cpdef i64 book(self, i64 earliest_ps, i64 size_bytes) except -1
