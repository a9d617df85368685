cimport cython
from maiaray.emulator.chip.microcode_structs cimport Formula, Formulas, CodeRow, RowFields, MicroStep, MicroStepFields
from maiaray.emulator.sim.arena cimport Arena
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class PackedMicrocode:
    cdef Arena _arena
    cdef MicroStep steps
    cdef CodeRow rows
    cdef Formulas formulas
    cdef readonly i64 word_count
    cdef list _instructions

    cdef object reserve(self, list instructions, i64 formulas, i64 word_count)
    cdef i64 instruction(self, MicroStep step) except -1
