cimport cython
from maiaray.chip.registers cimport Registers
from maiaray.chip.rows cimport Slot
from maiaray.sim.clock cimport i64
from maiaray.trace.records cimport Words

cdef i64 _MOVE, _ACCESS_WORDS

@cython.locals(outer_ps=i64, to_host=bint)
cpdef object record_instruction(Words words, i64 chip, Slot slot, i64 end_ps, i64 previous)
cpdef object record_operands(Words words, i64 chip, Slot slot, Registers registers)
cpdef object record_indexed(Words words, i64 chip, Slot slot)
