cimport cython
from maiaray.emulator.chip.microcode_structs cimport STOP
from maiaray.emulator.chip.sequencer cimport Sequencer
from maiaray.emulator.chip.state_structs cimport QueueEntry
from maiaray.emulator.sim.clock cimport i64

@cython.locals(at=i64, started=bint)
cpdef list held_queues(Sequencer chip)
@cython.locals(at=i64)
cpdef list held_processors(Sequencer chip)
@cython.locals(each=i64)
cdef object _issued(QueueEntry entry, bint started)
