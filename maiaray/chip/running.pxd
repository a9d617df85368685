cimport cython
from maiaray.chip.windows cimport Window
from maiaray.sim.clock cimport i64

@cython.final
cdef class Running:
    cdef readonly i64 row, identity, reads
    cdef readonly list formats, arguments
    cdef tuple seed
    cdef list[Window] windows
    cdef readonly bytearray message

    cdef object begin(self, i64 row, i64 identity, i64 reads, list formats, tuple seed)
    cpdef object stored(self, i64 operand)
