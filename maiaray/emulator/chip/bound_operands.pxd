cimport cython
from maiaray.emulator.chip.windows cimport DataWindow
from maiaray.emulator.sim.clock cimport i64

cdef object _BF16, _FP32, _FLOAT32

@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class BoundOperands:
    cdef readonly i64 row, identity, reads
    cdef readonly list formats, arguments
    cdef tuple seed
    cdef list[DataWindow] windows
    cdef readonly bytearray message

    cdef object begin(self, i64 row, i64 identity, i64 reads, list formats, tuple seed)
    cpdef object stored(self, i64 operand)
    cpdef object read(self, i64 operand)
    cpdef object read_exact(self, i64 operand)
    cpdef object product(self, bint transposed)
