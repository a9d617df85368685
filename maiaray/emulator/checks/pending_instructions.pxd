cimport cython
from maiaray.emulator.chip.control_processor cimport reach_row
from maiaray.emulator.chip.microcode_structs cimport LOAD, RECEIVE, SEND, value_of
from maiaray.emulator.chip.sequencer cimport Sequencer
from maiaray.emulator.chip.state_structs cimport Processor, ProcessorFields
from maiaray.emulator.sim.clock cimport i64

cdef i64 _MOST_INSTRUCTIONS

@cython.final
cdef class PendingInstructions:
    cdef readonly dict signals, messages
    cdef readonly bint complete
    cdef i64 _own_semaphores
    cdef set _semaphores, _awaited

    @cython.locals(copy=ProcessorFields, words=i64[::1], at=i64)
    cdef bint _walk_copy(self, Sequencer chip, i64 number) except -1
    @cython.locals(certain=bint)
    cdef bint _walk(self, Processor processor) except -1
