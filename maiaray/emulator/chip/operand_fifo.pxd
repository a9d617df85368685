cimport cython
from libc.string cimport memmove
from maiaray.emulator.chip.microcode_structs cimport Numbers
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address, prefetch

@cython.final
cdef class OperandFifo:
    cdef i64[::1] _numbers
    cdef i64 _head, _tail

    cdef Numbers add(self, i64 count) except NULL
    cdef Numbers take(self, i64 count) except NULL
    cdef object _make_room(self, i64 count)
    cdef inline Numbers _from(self, i64 at) except NULL
