cimport cython

ctypedef unsigned long long u64

cdef u64 _MASK, _ODD

cdef u64 _mix(u64 state, u64 word) noexcept
cpdef u64 chip_weight(u64 chip) noexcept

@cython.final
cdef class Digest:
    cdef u64[4] _moments

    @cython.locals(who=u64, task=u64, term=u64, power=u64)
    cpdef object add(self, u64 weight, u64 unit, u64 what, u64 size, u64 start, u64 end)
