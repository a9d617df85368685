cimport cython
from libc.stdint cimport uint32_t
from maiaray.emulator.chip.buffer_bytes cimport Alias, BufferBytes
from maiaray.emulator.sim.clock cimport i64

cdef object _ndarray, _empty, _FLOAT32, _UINT32

@cython.final
@cython.freelist(64)
cdef class DataWindow:
    cdef BufferBytes content
    cdef object dtype, snapshot
    cdef i64 first_byte, last_byte, axes, length, item_bytes
    cdef bint empty
    cdef i64[4] shape, strides

    cdef object place(self, BufferBytes content, dtype, i64 item_bytes, i64 offset_bytes)
    cdef object add_axis(self, i64 length, i64 stride_bytes)
    cpdef object array(self)
    cdef object resolve(self)
    cdef object materialise(self)
    cdef object begin_reading(self)
    @cython.locals(readers=list, at=i64)
    cdef object end_reading(self)
    @cython.locals(reader=DataWindow)
    cdef object prepare_writing(self)
    @cython.locals(axis=i64, row=i64, rows=i64, alike=bint, plain=bint, one_run=bint, size_bytes=i64, alias=Alias)
    cdef object copy_from(self, DataWindow source)
    cdef bint is_plain(self) except -1
    @cython.locals(row=i64, rows=i64, length=i64, target=uint32_t[::1])
    cdef object widened(self)
    @cython.locals(pairs=i64, count=i64, rows=i64, split=float[::1], target=float[:, ::1])
    cdef object projected(self, const float[:, :] vectors)
    cdef object _follow(self, Alias alias)
    @cython.locals(run_bytes=i64, axis=i64)
    cdef bint _is_one_run(self) except -1
    @cython.locals(rows=i64, axis=i64)
    cdef i64 _rows(self) except -1
    @cython.locals(at=i64, axis=i64)
    cdef unsigned char* _row(self, i64 row) except NULL
