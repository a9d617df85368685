cimport cython
from maiaray.emulator.chip.microcode_structs cimport MOVE, value_of
from maiaray.emulator.chip.state_structs cimport Processor, QueueEntry
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.trace.records cimport WordBuffer

cdef i64 _ACCESS_WORDS

@cython.locals(outer_ps=i64, to_host=bint)
cdef int record_instruction(WordBuffer words, i64 chip, QueueEntry entry, i64 end_ps, i64 previous) except -1
@cython.locals(at=i64)
cdef list record_operands(WordBuffer words, i64 chip, QueueEntry entry, Processor processor)
cdef object record_indexed(WordBuffer words, i64 chip, i64 identity, list table, running)
