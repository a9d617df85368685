cimport cython
from maiaray.chip.rows cimport STOP
from maiaray.chip.sequencer cimport Sequencer
from maiaray.chip.state cimport Slot
from maiaray.sim.clock cimport i64

@cython.locals(at=i64, started=bint)
cpdef list held_queues(Sequencer chip)
@cython.locals(at=i64)
cpdef list held_processors(Sequencer chip)
@cython.locals(each=i64)
cdef object _issued(Slot slot, bint started)
