cimport cython
from libc.stdint cimport uint64_t
from maiaray.emulator.sim.clock cimport i64

cdef uint64_t _MASK, _ODD

@cython.locals(state=uint64_t)
cpdef i64 scramble(uint64_t stream, uint64_t draw) noexcept
