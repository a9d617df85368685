cimport cython
from maiaray.emulator.sim.clock cimport i64

cdef object _FIRST_BYTE

@cython.final
@cython.no_gc
cdef class ByteWindow:
    cdef readonly i64 first_byte, end_byte, count, stride_bytes
    cdef readonly ByteWindow inner

    cdef ByteWindow at(self, i64 first_byte)
    cdef ByteWindow repeated(self, i64 count, i64 stride_bytes)
    cdef list[ByteWindow] copies(self, i64 first_byte, i64 end_byte, i64 most)

@cython.locals(window=ByteWindow)
cdef ByteWindow _run(i64 first_byte, i64 size_bytes)

@cython.locals(stride_bytes=i64, count=i64)
cpdef ByteWindow strided(i64 offset_bytes, i64 item_bytes, list axes)

@cython.locals(copy=ByteWindow)
cpdef bint intersect(ByteWindow a, ByteWindow b) except -1

@cython.locals(cover=ByteWindow)
cpdef i64 first_gap(ByteWindow target, list covers, i64 first_byte, i64 end_byte) except -2

@cython.locals(cover=ByteWindow, part=ByteWindow, top=i64, bottom=i64, period=i64, row=i64, low=i64, high=i64)
cdef i64 _gap_by_rows(
    ByteWindow target, list[ByteWindow] covers, i64 first_byte, i64 end_byte, i64 pitch_bytes
) except -2

@cython.locals(window=ByteWindow)
cdef list _opened(list windows, i64 low, i64 high, i64 pitch_bytes)

cdef i64 _period(ByteWindow window, i64 step_bytes) except -1
