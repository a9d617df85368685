cimport cython
from libc.stdint cimport int32_t, uint32_t
from maiaray.emulator.sim.clock cimport i64

cdef object _ndarray, _empty, _FLOAT32, _UINT32

cdef class DataWindow

@cython.final
cdef class BufferBytes:
    cdef object stored
    cdef list[DataWindow] readers
    cdef unsigned char[::1] raw

    @cython.locals(value=int32_t)
    cdef i64 int32_at(self, i64 offset_bytes) except? -1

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
    cdef object begin_reading(self)
    @cython.locals(readers=list, at=i64)
    cdef object end_reading(self)
    cdef object prepare_writing(self)
    @cython.locals(axis=i64, row=i64, rows=i64, alike=bint, size_bytes=i64)
    cdef object copy_from(self, DataWindow source)
    cdef bint is_plain(self) except -1
    @cython.locals(row=i64, rows=i64, length=i64, target=uint32_t[::1])
    cdef object widened(self)
    @cython.locals(pairs=i64, count=i64, rows=i64, split=float[::1], target=float[:, ::1])
    cdef object projected(self, const float[:, :] vectors)
    @cython.locals(run_bytes=i64, axis=i64)
    cdef bint _is_one_run(self) except -1
    @cython.locals(rows=i64, axis=i64)
    cdef i64 _rows(self) except -1
    @cython.locals(at=i64, axis=i64)
    cdef unsigned char* _row(self, i64 row) except NULL
