cimport cython
from libc.string cimport memset
from maiaray.emulator.chip.packed_microcode cimport PackedMicrocode
from maiaray.emulator.chip.datapath cimport Datapath
from maiaray.emulator.chip.recording cimport record_indexed, record_instruction, record_operands
from maiaray.emulator.chip.route_table cimport RouteTable
from maiaray.emulator.chip.microcode_structs cimport COMPUTE, LOAD, MOVE, RECEIVE, SEND, Numbers, value_of
from maiaray.emulator.chip.bound_operands cimport BoundOperands
from maiaray.emulator.chip.sequencer cimport Sequencer
from maiaray.emulator.chip.state_structs cimport BURST, FINISH, LoopWatch, QueueState, Processor, QueueEntry, EntryFields, prefetch_entry
from maiaray.emulator.chip.counters cimport Counters
from maiaray.emulator.sim.bandwidth cimport book_route, contend, yield_until_ps
from maiaray.emulator.sim.clock cimport duration_ps, i64
from maiaray.emulator.sim.pointers cimport Address, prefetch
from maiaray.emulator.trace.records cimport Recorder

cdef i64 _RANK_REGISTER, _CLUSTER_REGISTER, _TILE_REGISTER

cdef class NetworkPort:
    cdef int post(self, QueueEntry entry, i64 channel, bint sending) except -1
    cdef object signal(self, i64 peer, i64 semaphore, i64 amount)

cdef class Chip(Sequencer):
    cdef readonly Recorder recorder
    cdef readonly Counters counters
    cdef readonly Datapath datapath
    cdef public NetworkPort port
    cdef readonly object slowdown
    cdef readonly i64 burst_bytes, end_ps, retired
    cdef unsigned long long weight
    cdef bint prioritised, has_values
    cdef readonly bint stopped
    cdef public bint signalled
    cdef public object on_turn
    cdef dict _runnings, _indexed

    @cython.locals(code=PackedMicrocode, at=i64, register=i64, counts=i64[::1])
    cpdef object begin(self, executable, i64 rank, arguments, i64 at_ps)
    cpdef object end(self)
    cdef void warm(self) noexcept
    cdef BoundOperands running(self, QueueEntry entry)
    cdef i64 carry(self, QueueEntry entry, i64 size_bytes) except -1
    cdef int contend(self, QueueEntry entry, i64 change) except -1
    cdef int complete(self, QueueEntry entry, i64 at_ps) except -1
    cdef object take_signal(self, i64 semaphore, i64 amount)
    cdef object export_signal(self, i64 peer, i64 semaphore, i64 amount)
    cdef object refuse(self, Processor processor)
    cdef object report_turn(self, Processor processor)
    cdef int prepare(self, QueueEntry entry, Processor processor) except -1
    cdef int launch(self, QueueState queue, QueueEntry entry) except -1
    cdef int burst(self, QueueState queue, QueueEntry entry) except -1
    cdef int retire(self, QueueState queue, QueueEntry entry) except -1
    @cython.final
    cdef int _bind(self, QueueEntry entry, Processor processor) except -1
    @cython.final
    cdef inline int _move_burst(self, QueueState queue, QueueEntry entry) except -1
    @cython.final
    cdef bint _slow(self, QueueEntry entry) except -1
