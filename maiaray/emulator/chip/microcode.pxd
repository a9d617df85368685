cimport cython
cimport maiaray.emulator.chip.microcode_structs as ops
from maiaray.emulator.chip.microcode_structs cimport Formula, FormulaSpan
from maiaray.emulator.chip.packed_microcode cimport PackedMicrocode
from maiaray.emulator.chip.terms cimport Step, Term, Terms, TermSum
from maiaray.emulator.isa.expr cimport high, low
from maiaray.emulator.sim.clock cimport i64

cdef object _SET, _LOAD, _LOOP, _END

@cython.final
cdef class _Loop:
    cdef set written
    cdef list entry, body
    cdef bint is_open

@cython.final
cdef class Microcode:
    cdef Terms _terms
    cdef object _written_in_loops, _instruction
    cdef _Loop _loop
    cdef list[_Loop] _loops
    cdef i64 _clock
    cdef list _written_at
    cdef dict _known
    cdef list[TermSum] _formulas
    cdef list[Step] _risky
    cdef set _risked
    cdef FormulaSpan _span

    @cython.locals(step=Step)
    cdef object pack(self, PackedMicrocode packed)
    cdef object begin(self, instruction)
    cdef Formula formula(self, value) except *
    cdef FormulaSpan span(self, values) except *
    cdef Formula condition(self, value) except *
    cdef object issue(self, i64 row, instruction)
    @cython.locals(step=Step, start=Step, loop=_Loop)
    cdef object control(self, instruction)
    cdef object _emit(self, Step step)
    cdef object _write(self, registers)
    cdef TermSum _needed(self, value)
    cdef object _need(self, Term term)
    @cython.locals(known=tuple, loop=_Loop, known_at=i64, register=Py_ssize_t)
    cdef bint _is_known(self, Term term) except -1

cdef object _written(instruction)
cdef list _written_in_loops(instructions)
