cimport cython
from libc.stdint cimport uint64_t
from maiaray.emulator.sim.clock cimport i64

cdef i64 _WIDTH, _INSTRUCTION, _BUFFER
cdef uint64_t _MULTIPLIER

@cython.final
cdef class OperandIndex:
    cdef readonly i64 count
    cdef i64[::1] _wanted, _records, _table
    cdef const i64[::1] _words

    @cython.locals(instructions=i64[::1], numbers=i64[::1], kept=i64, record=i64, at=i64)
    cpdef object number(self, const i64[::1] words)
    cdef i64 _find(self, i64 at) except -1
    @cython.locals(mixed=uint64_t)
    cdef i64 _home(self, i64 at) except -1
    cdef bint _matches(self, i64 at, i64 known) except -1
    cdef object _grow(self)
