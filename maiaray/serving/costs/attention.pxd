cimport cython
from maiaray.serving.costs.grid cimport Curve, Stairs, Surface, added, pair
from maiaray.serving.work cimport Work
from maiaray.sim.clock cimport i64

cdef double _BRACKET
cdef i64 _SHORT_CHUNK

@cython.final
cdef class AttentionCosts:
    cdef Surface _decodes, _short_prefills
    cdef Stairs _prefill
    cdef Curve _paces
    cdef i64 _queues, _window, _span
    cdef i64[::1] _queued
    cdef readonly i64 answers

    @cython.locals(decodes=i64, prefills=i64, answers=i64, row=i64, queue=i64, place=i64,
                   start=i64, stop=i64, ends_at=i64, before=i64, longest_ns=double, total=pair,
                   alone=pair, least=i64, tokens=i64)
    cpdef pair of(self, Work work, i64 first_row, i64 end_row, double beside_ns)
    @cython.locals(tokens=i64, done=i64, busy=i64, shortest=i64, place=i64, turns=i64,
                   paced=double, even=pair)
    cdef pair _of_decodes(self, i64 count)
