cimport cython
from maiaray.emulator.chip.engines cimport Chip
from maiaray.emulator.chip.state_structs cimport LoopWatch
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.event_scheduler cimport EventScheduler
from maiaray.emulator.trace.records cimport WordBuffer

@cython.locals(address=size_t, level=i64)
cpdef object watch_loops(Chip chip, watches)
@cython.locals(chip=Chip, total=i64)
cpdef i64 total_retired(list chips) except -1
@cython.locals(latest_ps=i64)
cpdef i64 latest_clock_ps(EventScheduler scheduler) except -1
@cython.locals(chip=Chip, words=WordBuffer)
cpdef bytes take_operations(list chips)
@cython.locals(chip=Chip, table=i64[:, ::1])
cpdef object return_operations(dict chips, bytes rows)
