cimport cython
from maiaray.emulator.chip.rows cimport MOVE, value_of
from maiaray.emulator.chip.state cimport Processor, QueueEntry
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.trace.records cimport Words

cdef i64 _ACCESS_WORDS

@cython.locals(outer_ps=i64, to_host=bint)
cdef int record_instruction(Words words, i64 chip, QueueEntry slot, i64 end_ps, i64 previous) except -1
@cython.locals(at=i64)
cdef list record_operands(Words words, i64 chip, QueueEntry slot, Processor processor)
cdef object record_indexed(Words words, i64 chip, i64 identity, list table, running)
