cimport cython

ctypedef unsigned long long u64

cdef u64 _MASK, _ODD

cdef u64 _mix(u64 state, u64 word) noexcept

@cython.final
cdef class Digest:
    cdef readonly u64 total

    @cython.locals(who=u64, task=u64, when=u64)
    cpdef object add(self, u64 chip, u64 identity, u64 what, u64 size, u64 start, u64 end)
