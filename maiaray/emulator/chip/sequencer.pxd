cimport cython
from maiaray.emulator.chip.control_processor cimport reach_row
from maiaray.emulator.chip.route_table cimport RouteTable
from maiaray.emulator.chip.microcode_structs cimport MOVE, RECEIVE, Numbers, CodeRow, value_of
from maiaray.emulator.chip.state_structs cimport (
    BURST, FINISH, FIRST_SIGNAL, PREFETCH_RING, WAKE,
    QueueState, Processor, SemaphoreState, QueueEntry, EntryFields,
    note_retirement, prefetch_entry, retirement_ps,
)
from maiaray.emulator.chip.unit_storage cimport UnitStorage
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.events cimport EventQueue, Handler, event_order
from maiaray.emulator.sim.pointers cimport Address, prefetch

cdef i64 _NO_THRESHOLD, _PLACE_BITS

cdef class Sequencer(UnitStorage):
    cdef readonly i64 chip, outstanding
    cdef i64 order
    cdef bint takes_contested
    cdef readonly bint defers
    cdef readonly RouteTable route_table

    cdef object clear(self)
    @cython.final
    cdef inline int at(self, i64 time_ps, Address subject, i64 kind) except -1
    cdef void preview(self, i64 argument) noexcept
    cdef int fire(self, i64 argument) except -1
    @cython.final
    cdef int issue(self, Processor processor) except -1
    cpdef object catch_up(self)
    @cython.final
    cdef int decode(self, Processor processor) except -1
    @cython.final
    cdef inline int fill_queues(self, Processor processor) except -1
    @cython.final
    @cython.locals(each=i64, semaphore=i64)
    cdef inline int enqueue(self, Processor processor, CodeRow row, QueueState queue, bint active) except -1
    @cython.final
    cdef int advance(self, QueueState queue) except -1
    @cython.final
    @cython.locals(each=i64)
    cdef inline bint may_start(self, QueueState queue, QueueEntry entry) except -1
    @cython.final
    cdef inline void park(self, QueueState queue, SemaphoreState semaphore, i64 threshold) noexcept
    @cython.final
    @cython.locals(each=i64)
    cdef int finish(self, QueueState queue, QueueEntry finished) except -1
    @cython.final
    @cython.locals(semaphore=i64, count=i64)
    cdef inline int signal(self, QueueEntry entry, i64 which) except -1
    @cython.final
    cdef int increment(self, SemaphoreState semaphore, i64 amount, i64 signaller) except -1
    @cython.final
    cdef inline QueueEntry take(self, CodeRow row) except NULL
    @cython.final
    cdef inline void recycle(self, QueueEntry entry) noexcept
    cdef object export_signal(self, i64 peer, i64 semaphore, i64 amount)
    cdef int copy_next(self, QueueState queue, QueueEntry entry) except -1
    cdef object refuse(self, Processor processor)
    cdef object report_turn(self, Processor processor)
    cdef int prepare(self, QueueEntry entry, Processor processor) except -1
    cdef int launch(self, QueueState queue, QueueEntry entry) except -1
    cdef int burst(self, QueueState queue, QueueEntry entry) except -1
    cdef int retire(self, QueueState queue, QueueEntry entry) except -1

cdef void append(QueueState queue, QueueEntry entry) noexcept
