cimport cython
from maiaray.emulator.sim.clock cimport i64

cdef extern from *:
    """
    /* Cython returns an unset pair with the exception for a wrong tuple. Nothing reads it. */
    #if defined(__GNUC__) && !defined(__clang__)
    #pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
    #endif
    """

ctypedef (double, double) pair

@cython.final
cdef class Axis:
    cdef i64[::1] knots
    cdef i64 _latest

    @cython.locals(low=i64, high=i64, middle=i64)
    cdef inline i64 below(self, double x) except -1
    cdef inline double share(self, i64 low, double x) except? -1

@cython.final
cdef class Curve:
    cdef Axis _axis
    cdef double[::1] _times, _energies
    cdef object _measure

    @cython.locals(low=i64, high=i64, share=double, first=pair)
    cpdef pair at(self, double x)
    cdef object _learn(self, i64 place)

@cython.final
cdef class Surface:
    cdef Axis _axis
    cdef list[Curve] _curves

    @cython.locals(low=i64, share=double)
    cpdef pair at(self, double x, double y)

@cython.final
cdef class Stairs:
    cdef object _curve_at
    cdef i64 _most
    cdef dict _curves
    cdef Curve _widest

    @cython.locals(low=i64, high=i64, middle=i64, lower=pair, upper=pair, between=pair)
    cpdef pair at(self, i64 x, double y, double share, double beside_ns)
    cdef Curve _curve(self, i64 x)

cpdef pair blend(pair first, pair second, double share) noexcept
cpdef pair added(pair total, pair more, double times) noexcept
