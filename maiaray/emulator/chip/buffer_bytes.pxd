cimport cython
from libc.stdint cimport int32_t
from maiaray.emulator.sim.clock cimport i64

cdef i64 _MOST_ALIASES

cdef class BufferBytes

@cython.final
@cython.freelist(64)
cdef class Alias:
    cdef i64 start, stop, shift
    cdef BufferBytes source

@cython.final
cdef class BufferBytes:
    cdef object stored
    cdef bint read_only, may_alias
    cdef list readers
    cdef list[Alias] _aliases
    cdef unsigned char[::1] raw

    @cython.locals(value=int32_t)
    cdef i64 int32_at(self, i64 offset_bytes) except? -1
    cdef object add_alias(self, Alias alias)
    cdef Alias alias_over(self, i64 start, i64 stop)
    cdef object materialise(self, i64 start, i64 stop)
    @cython.locals(is_involved=bint)
    cdef object detach(self, stored)
    @cython.locals(kept=list, first=i64, end=i64)
    cdef object _cut(self, i64 start, i64 stop, bint copies)
