cimport cython
cimport maiaray.emulator.chip.microcode_structs as ops
from maiaray.emulator.chip.microcode_structs cimport Numbers, CodeRow, MicroStep, value_of
from maiaray.emulator.chip.state_structs cimport Processor
from maiaray.emulator.sim.clock cimport i64

@cython.locals(jump=i64, source=i64, target=i64, value=i64, a=i64, b=i64)
cdef bint reach_row(Processor processor) except -1
cdef int _note_turn(Processor processor, i64 loop) except -1
