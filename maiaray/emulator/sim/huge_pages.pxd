cimport cython
from maiaray.emulator.sim.pointers cimport Address, use_huge_page

cdef size_t _PAGE_BITS, _FEW

@cython.final
cdef class HugePages:
    cdef size_t _latest
    cdef set _seen
    cdef list _filling

    @cython.locals(page=size_t, full=size_t)
    cdef int note(self, thing) except -1
