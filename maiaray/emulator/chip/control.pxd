cimport cython
from maiaray.emulator.chip.rows cimport (
    ASSIGN, DIVIDE, END, EQUAL, ISSUE, LESS, LOOP, MAXIMUM, MINIMUM, MODULO, MULTIPLY, SKIP, STOP,
    SUM, Numbers, Row, Step, value_of,
)
from maiaray.emulator.chip.state cimport Processor
from maiaray.emulator.sim.clock cimport i64

@cython.locals(jump=i64, source=i64, target=i64, value=i64, a=i64, b=i64)
cdef bint reach_row(Processor processor) except -1
