cimport cython
from maiaray.emulator.chip.operand_fifo cimport OperandFifo
from maiaray.emulator.chip.microcode_structs cimport value_of
from maiaray.emulator.chip.bound_operands cimport BoundOperands
from maiaray.emulator.chip.state_structs cimport Processor, QueueEntry
from maiaray.emulator.chip.buffer_bytes cimport BufferBytes
from maiaray.emulator.chip.windows cimport DataWindow
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class InstructionPlan:
    cdef i64 reads, touches, first_buffer
    cdef list buffers, axes, formats, dtypes, item_bytes
    cdef bint receives, loads_int32
    cdef object execute

@cython.final
cdef class Datapath:
    cdef readonly object memory, probes
    cdef readonly bint values
    cdef bint _stops_at_nan
    cdef tuple _seed
    cdef object _program
    cdef list _plans
    cdef dict[object, BufferBytes] _contents
    cdef set _written
    cdef list[OperandFifo] _fifos
    cdef BufferBytes _last
    cdef i64 _last_key

    cdef int hold(self, QueueEntry entry, Processor processor) except -1
    @cython.locals(plan=InstructionPlan, value=i64, last=i64)
    cdef bint load(self, QueueEntry entry, Processor processor) except -1
    @cython.locals(plan=InstructionPlan, running=BoundOperands, window=DataWindow, at=i64, _=i64)
    cdef BoundOperands start(self, QueueEntry entry)
    @cython.locals(plan=InstructionPlan, windows=list[DataWindow], loaded=i64)
    cdef i64 finish(self, BoundOperands running, i64 now_ps) except? -1
    cdef InstructionPlan _plan(self, i64 row)
    @cython.locals(content=BufferBytes, key=i64)
    cdef BufferBytes _content(self, i64 buffer, i64 unit)
