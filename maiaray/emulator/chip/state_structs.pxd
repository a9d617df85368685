from libc.stdint cimport int16_t, int32_t, uint8_t
from maiaray.emulator.chip.microcode_structs cimport Formulas, Numbers, CodeRow, MicroStep
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport prefetch
from maiaray.emulator.sim.resource_structs cimport Route

cdef enum:
    WAKE, FINISH, FIRST_SIGNAL, SECOND_SIGNAL, BURST

cdef enum:
    PREFETCH_RING = 32

cdef struct EntryFields
cdef struct QueueFields
cdef struct ProcessorFields

ctypedef EntryFields* QueueEntry
ctypedef QueueEntry* Entries
ctypedef QueueFields* QueueState
ctypedef ProcessorFields* Processor

# Three cache lines, the first with all that a waiting instruction needs.
cdef struct EntryFields:
    CodeRow row
    QueueEntry later
    i64 issued_ps
    int32_t[2] wait_semaphore
    i64[2] wait_threshold, wait_decrement
    i64 work, identity
    Route route
    i64 unmoved_local_bytes
    int32_t[2] signal_semaphore
    i64[2] signal_increment
    int32_t operation, peer
    QueueState queue
    i64 start_ps, due_ps, unmoved_bytes, released_by, outer_ps, resumed_by
    uint8_t active, done, bound, indexed, path, signals_due

cdef struct QueueFields:
    QueueEntry oldest, unstarted, newest
    Processor processor
    QueueState next_waiter
    i64 free_ps, last_retired
    int32_t length
    uint8_t busy, parked, appended, started
    Entries upcoming
    Route route
    int32_t route_source, route_target, index, lane
    QueueEntry uncopied

cdef struct WatchFields:
    i64 decoded, weight, mask, least

ctypedef WatchFields* LoopWatch

cdef struct ProcessorFields:
    MicroStep step
    Numbers words
    CodeRow rows
    QueueState queues
    i64 time_ps, decoded, issued
    int32_t stalled_on, word_count
    i64 issue_ps, clock_hz, resumed_by
    i64[2] signal_ps
    Formulas formulas
    int32_t place, level
    uint8_t halted, deferred
    int16_t starved
    int32_t turned
    LoopWatch watches

cdef struct SemaphoreFields:
    i64 count, least_threshold
    QueueState first_waiter, last_waiter

ctypedef SemaphoreFields* SemaphoreState

cdef inline void note_retirement(QueueState queue, i64 time_ps) noexcept:
    (<i64*>queue.upcoming)[queue.appended] = time_ps
    queue.appended = (queue.appended + 1) % PREFETCH_RING

cdef inline i64 retirement_ps(QueueState queue, i64 ago) noexcept:
    return (<i64*>queue.upcoming)[<size_t>(queue.appended - ago) % PREFETCH_RING]

cdef inline void prefetch_entry(QueueState queue, i64 ahead) noexcept:
    prefetch(queue.upcoming[<size_t>(queue.started + ahead) % PREFETCH_RING], sizeof(EntryFields))
