cimport cython
from maiaray.emulator.isa.expr cimport Expr, high, low, maximum, minimum

cpdef tuple as_shape(object shape)
cpdef tuple packed_strides(tuple shape, object dtype)
cpdef str blanks(object shape)

@cython.final
cdef class Tensor:
    cdef readonly tuple shape, _strides_bytes, _requirements
    cdef readonly object dtype, _draft, _block, _unit, _scope, _offset_bytes
    cdef readonly bint _manual

    cpdef Tensor _requiring(self, tuple requirements)
    cdef list _spelled_out(self, tuple key)

cdef bint _is_everything(object index) except -1
cdef object _position(object index, object length, object otherwise)
