cimport cython
from maiaray.sim.clock cimport i64

cdef object _ndarray

cdef class Window

@cython.final
cdef class Content:
    cdef object stored
    cdef list[Window] readers

@cython.final
cdef class Window:
    cdef Content content
    cdef object dtype, snapshot
    cdef i64 first_byte, last_byte, axes, length
    cdef bint empty
    cdef i64[4] shape, strides

    cdef object place(self, Content content, dtype, i64 offset_bytes)
    cdef object add_axis(self, i64 length, i64 stride_bytes)
    cpdef object array(self)
    cdef object begin_reading(self)
    cdef object end_reading(self)
    cdef object prepare_writing(self)
    cdef object copy_from(self, Window source)
