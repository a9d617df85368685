cimport cython
from libc.string cimport memset
from maiaray.emulator.chip.code cimport Code
from maiaray.emulator.chip.datapath cimport Datapath
from maiaray.emulator.chip.recording cimport record_indexed, record_instruction, record_operands
from maiaray.emulator.chip.route_table cimport RouteTable
from maiaray.emulator.chip.rows cimport COMPUTE, LOAD, MOVE, RECEIVE, SEND, Numbers, value_of
from maiaray.emulator.chip.running cimport Running
from maiaray.emulator.chip.sequencer cimport Sequencer
from maiaray.emulator.chip.state cimport BURST, FINISH, EngineQueue, Processor, QueueEntry, SlotFields, foresee
from maiaray.emulator.chip.counters cimport Tally
from maiaray.emulator.sim.bandwidth cimport book_route, contend, yield_until_ps
from maiaray.emulator.sim.clock cimport duration_ps, i64
from maiaray.emulator.sim.pointers cimport Address, prefetch
from maiaray.emulator.trace.records cimport Recorder

cdef i64 _RANK_REGISTER, _CLUSTER_REGISTER, _TILE_REGISTER

cdef class NetworkPort:
    cdef int post(self, QueueEntry slot, i64 channel, bint sending) except -1
    cdef object signal(self, i64 peer, i64 semaphore, i64 amount)

cdef class Chip(Sequencer):
    cdef readonly Recorder recorder
    cdef readonly Tally tally
    cdef readonly Datapath datapath
    cdef public NetworkPort port
    cdef readonly object pace
    cdef readonly i64 burst_bytes, end_ps, retired
    cdef bint prioritised, has_values
    cdef readonly bint stopped
    cdef public bint signalled
    cdef dict _runnings, _indexed

    @cython.locals(code=Code, at=i64, register=i64, counts=i64[::1])
    cpdef object begin(self, listing, i64 rank, arguments, i64 at_ps)
    cpdef object end(self)
    cdef void warm(self) noexcept
    cdef Running running(self, QueueEntry slot)
    @cython.final
    cdef int complete(self, QueueEntry slot, i64 at_ps) except -1
    cdef object take_signal(self, i64 semaphore, i64 amount)
    cdef object export_signal(self, i64 peer, i64 semaphore, i64 amount)
    cdef object refuse(self, Processor processor)
    cdef int prepare(self, QueueEntry slot, Processor processor) except -1
    cdef int launch(self, EngineQueue queue, QueueEntry slot) except -1
    cdef int burst(self, EngineQueue queue, QueueEntry slot) except -1
    cdef int retire(self, EngineQueue queue, QueueEntry slot) except -1
    @cython.final
    cdef int _bind(self, QueueEntry slot, Processor processor) except -1
    @cython.final
    cdef inline int _move_burst(self, EngineQueue queue, QueueEntry slot) except -1
    @cython.final
    cdef bint _slow(self, QueueEntry slot) except -1
