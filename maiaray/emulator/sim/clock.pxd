from libc.stdint cimport int64_t

ctypedef int64_t i64

cdef i64 _DIRECT_LIMIT, _PS_PER_S

cpdef i64 duration_ps(i64 amount, i64 per_second) except? -1
