from libc.stdint cimport int32_t, uint8_t
from maiaray.emulator.chip.rows cimport Formulas, Numbers, Row, Step
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport prefetch
from maiaray.emulator.sim.resources cimport Route

cdef enum:
    WAKE, FINISH, FIRST_SIGNAL, SECOND_SIGNAL, BURST

cdef enum:
    FORESEEN = 32

cdef struct SlotFields
cdef struct QueueFields
cdef struct ProcessorFields

ctypedef SlotFields* QueueEntry
ctypedef QueueEntry* Slots
ctypedef QueueFields* EngineQueue
ctypedef ProcessorFields* Processor

# Three cache lines, the first with all that a waiting instruction needs.
cdef struct SlotFields:
    Row row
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
    EngineQueue queue
    i64 start_ps, due_ps, unmoved_bytes, released_by, outer_ps, resumed_by
    uint8_t active, done, bound, indexed, path, signals_due

cdef struct QueueFields:
    QueueEntry oldest, unstarted, newest
    Processor processor
    EngineQueue next_waiter
    i64 free_ps, last_retired
    int32_t length
    uint8_t busy, parked, appended, started
    Slots coming
    Route route
    int32_t route_source, route_target, index, lane
    QueueEntry uncopied

cdef struct ProcessorFields:
    Step step
    Numbers words
    Row rows
    EngineQueue queues
    i64 time_ps, decoded, issued
    int32_t stalled_on, word_count
    i64 issue_ps, clock_hz, resumed_by
    i64[2] signal_ps
    Formulas formulas
    int32_t place, level
    bint halted

cdef struct SemaphoreFields:
    i64 count, least_threshold
    EngineQueue first_waiter, last_waiter

ctypedef SemaphoreFields* Semaphore

cdef inline void foresee(EngineQueue queue, i64 ahead) noexcept:
    prefetch(queue.coming[<size_t>(queue.started + ahead) % FORESEEN], sizeof(SlotFields))
