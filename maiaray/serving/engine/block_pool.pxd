cimport cython
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class BlockPool:
    cdef readonly i64 count, free
    cdef readonly list returned

    @cython.locals(kept=i64, untouched=i64, place=i64, taken=list)
    cpdef list take(self, i64 count)
    cpdef object give(self, list blocks)
