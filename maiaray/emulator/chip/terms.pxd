cimport cython
cimport maiaray.emulator.chip.microcode_structs as ops
from maiaray.emulator.chip.microcode_structs cimport Formula, MicroStepFields
from maiaray.emulator.isa.expr cimport Expr, high, low
from maiaray.emulator.sim.clock cimport i64

cdef object _LIMIT, _SUM, _VARIABLE, _REGISTER_AT
cdef dict _CODES

@cython.final
cdef class Step:
    cdef MicroStepFields fields

@cython.final
cdef class Term:
    cdef i64 word
    cdef frozenset inputs
    cdef Step step
    cdef list operands
    cdef bint risky

@cython.final
cdef class TermSum:
    cdef Term first, second
    cdef Formula fields

@cython.final
cdef class Address:
    cdef i64 first
    cdef Term offset
    cdef object candidates

@cython.final
cdef class Terms:
    cdef list[Term] _registers
    cdef Term _zero
    cdef TermSum nothing
    cdef Address _nowhere
    cdef dict _formulas, _terms
    cdef i64 word_count

    @cython.locals(found=TermSum)
    cdef TermSum formula(self, value)
    cdef Address address(self, register)
    @cython.locals(term=Expr, modulus=object)
    cdef tuple assignment(self, Address target, value)
    cdef Step step(self, int code, i64 target, TermSum a)
    @cython.locals(step=Step)
    cdef Step _step(self, int code, i64 target, TermSum a, TermSum b, i64 factor, Address source)
    @cython.locals(code=int, risky=bint)
    cdef TermSum _lower(self, Expr value)
    cdef TermSum _sum(self, constant, list terms)
    cdef Term _word(self, TermSum formula)
    @cython.locals(term=Term, operand=Term, operands=tuple, constants=tuple, key=tuple)
    cdef Term _term(self, int code, TermSum a, TermSum b, i64 factor, Address source, bint risky)

cdef object _reach(value)
@cython.locals(total=TermSum)
cdef TermSum _term_sum(i64 constant, Term first, Term second)
