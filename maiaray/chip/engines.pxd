from maiaray.chip.control cimport ControlProcessor, EngineQueue
from maiaray.chip.datapath cimport Datapath
from maiaray.chip.registers cimport Registers
from maiaray.chip.rows cimport Slot
from maiaray.chip.sequencer cimport Sequencer
from maiaray.sim.clock cimport duration_ps, i64
from maiaray.sim.events cimport Handler
from maiaray.trace.records cimport Recorder

cdef i64 _COMPUTE, _MOVE, _SEND, _RECEIVE, _LOAD, _FINISH, _BURST
cdef i64 _HBM_PLACE, _OPERATION_WIDTH

cdef class NetworkPort(Handler):
    cdef object post(self, Slot slot, i64 channel, bint sending)

cdef class Chip(Sequencer):
    cdef readonly Recorder recorder
    cdef readonly bint values
    cdef readonly Datapath datapath
    cdef public NetworkPort port
    cdef readonly i64 burst_bytes, end_ps, retired
    cdef readonly i64[::1] operations

    cdef object complete(self, Slot slot, i64 at_ps)
    cdef object refuse(self, ControlProcessor processor)
    cdef object prepare(self, Slot slot, Registers registers)
    cdef object launch(self, EngineQueue queue, Slot slot)
    cdef object burst(self, EngineQueue queue, Slot slot)
    cdef object retire(self, EngineQueue queue, Slot slot)
    cdef object _count(self, Slot slot)
