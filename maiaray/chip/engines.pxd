cimport cython
from maiaray.chip.control cimport ControlProcessor, EngineQueue
from maiaray.chip.datapath cimport Datapath
from maiaray.chip.recording cimport record_indexed, record_instruction, record_operands
from maiaray.chip.rows cimport Slot
from maiaray.chip.sequencer cimport Sequencer
from maiaray.sim.clock cimport duration_ps, i64
from maiaray.sim.events cimport Handler
from maiaray.trace.records cimport Recorder

cdef i64 _COMPUTE, _MOVE, _SEND, _RECEIVE, _LOAD, _FINISH, _BURST
cdef i64 _METERS, _ISSUES, _OPERAND_BYTES, _TENSOR_CYCLES, _VECTOR_CYCLES, _OPERATION_WIDTH

cdef class NetworkPort(Handler):
    cdef object post(self, Slot slot, i64 channel, bint sending)
    cdef object signal(self, i64 peer, i64 semaphore, i64 amount)

cdef class Chip(Sequencer):
    cdef readonly Recorder recorder
    cdef bint prioritised
    cdef readonly Datapath datapath
    cdef public NetworkPort port
    cdef readonly object pace
    cdef readonly bint stopped
    cdef public bint signalled
    cdef readonly i64 burst_bytes, end_ps, retired
    cdef readonly i64[::1] operations, meters

    cdef object complete(self, Slot slot, i64 at_ps)
    cdef object take_signal(self, i64 semaphore, i64 amount)
    cdef object export_signal(self, i64 peer, i64 semaphore, i64 amount)
    cdef object refuse(self, ControlProcessor processor)
    cdef object prepare(self, Slot slot, ControlProcessor processor)
    cdef object launch(self, EngineQueue queue, Slot slot)
    cdef object burst(self, EngineQueue queue, Slot slot)
    cdef object retire(self, EngineQueue queue, Slot slot)
    cdef bint _slow(self, Slot slot) except -1
    @cython.locals(multiplied=bint, on_tensor_unit=bint)
    cdef object _count(self, Slot slot)
