cimport cython
from maiaray.emulator.checks.vector_clocks cimport Clocks
from maiaray.emulator.checks.windows cimport ByteWindow, first_gap, intersect, strided
from maiaray.emulator.sim.clock cimport i64

cdef i64 _READS, _WRITES, _INEXACT, _AXES, _BOX, _WITNESS, _PARENT, _RIGHT, _NODE
cdef i64 _UNUSED, _UNKNOWN, _RECENT

@cython.final
cdef class Accesses:
    cdef readonly dict races, unwritten
    cdef Clocks clocks
    cdef i64 _instruction, _clock, _next_node
    cdef i64[::1] _slot, _tick, _receipt, _row, _line, _mode, _buffer, _settled, _boxes
    cdef i64[::1] _latest, _user, _older, _operand, _first_use, _next_use
    cdef i64[::1] _order, _nodes, _leaf, _readers, _writers
    cdef i64[:, ::1] _shapes
    cdef list[ByteWindow] _windows
    cdef dict _recent

    @cython.locals(use=i64)
    cdef object _link_uses(self, i64 count, i64[::1] instructions, i64[::1] operands)
    cdef i64 _build_node(self, i64 first, i64 end, i64 parent) except -1
    cdef object perform(self, i64 instruction, i64 clock)
    @cython.locals(window=ByteWindow, root=i64)
    cpdef i64 first_unwritten(self, i64 operand) except -2
    @cython.locals(key=tuple)
    cdef object _require_written(self, i64 operand)
    @cython.locals(recent=list)
    cdef object _remember(self, i64 operand)
    cdef object _collect(self, i64 node, i64 operand, list covers)
    cdef object _enter(self, i64 use, i64 operand)
    cdef i64 _search(self, i64 node, i64 operand) except -3
    @cython.locals(witness=i64, use=i64, lines=tuple)
    cdef i64 _compare(self, i64 other, i64 operand) except -3
    cdef i64 _both(self, i64 a, i64 b) except -3
    cpdef bint is_ever_written(self, i64 operand) except -1
    cdef bint _supersedes(self, i64 earlier) except -1
    cdef bint _in_line(self, i64 a, i64 b) except -1
    cdef bint _has_ended(self, i64 instruction) except -1
    @cython.locals(low=i64)
    cdef bint _is_near(self, i64 node, i64 operand) except -1
    cdef ByteWindow _window(self, i64 operand)
