cimport cython
from maiaray.sim.clock cimport i64

cdef i64 _CONSTANT, _SUM, _MULTIPLY, _DIVIDE, _MODULO, _MINIMUM, _MAXIMUM, _LESS, _EQUAL

@cython.final
cdef class Registers:
    cdef i64 _first, _registers
    cdef i64[::1] _words, _table

    cpdef i64 read(self, i64 register) except? -1
    @cython.locals(at=i64, end=i64)
    cpdef object write(self, i64 register, i64 value)
    cpdef object clear(self)
    cdef object copy_from(self, Registers other)
    cpdef i64 value(self, i64 reference) except? -1
    @cython.locals(flag=i64)
    cdef inline i64 _keep(self, i64 row, i64 value) except? -1
    @cython.locals(at=i64)
    cdef i64 _compute(self, i64 row) except? -1
    cdef inline i64 _apply(self, i64 code, i64 a, i64 b) except? -1

cdef i64 _value(Registers registers, i64 reference) except? -1
