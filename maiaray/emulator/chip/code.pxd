cimport cython
from maiaray.emulator.chip.rows cimport (
    ASSIGN, COMPUTE, DIVIDE, END, EQUAL, ISSUE, LESS, LOAD, LOOP, MAXIMUM, MINIMUM, MODULO, MOVE,
    MULTIPLY, PASS, RECEIVE, SEND, SKIP, STOP, SUM,
    Formula, Formulas, Row, RowFields, Step, StepFields,
)
from maiaray.emulator.sim.arena cimport Arena
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class Code:
    cdef Arena _arena
    cdef Step steps
    cdef Row rows
    cdef Formulas formulas
    cdef i64 word_count
    cdef list _instructions

    cdef i64 instruction(self, Step step) except -1
