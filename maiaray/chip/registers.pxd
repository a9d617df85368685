cimport cython
from maiaray.sim.clock cimport i64

cdef i64 _CONSTANT, _VARIABLE, _SUM, _MULTIPLY, _DIVIDE, _MODULO, _MINIMUM, _MAXIMUM, _LESS, _EQUAL

@cython.final
cdef class Registers:
    cdef i64[::1] _table, _registers, _results, _changed
    cdef i64 _tick

    cpdef i64 read(self, i64 register) except? -1
    cpdef object write(self, i64 register, i64 depth, i64 value)
    cpdef object clear(self)
    cdef object copy_from(self, Registers other)
    cpdef i64 value(self, i64 reference) except? -1
    cdef i64 _row_value(self, i64 row) except? -1
    cdef i64 _compute(self, i64 at) except? -1
