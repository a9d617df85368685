cimport cython
from libc.string cimport memset
from maiaray.emulator.chip.code cimport Code
from maiaray.emulator.chip.rows cimport Numbers
from maiaray.emulator.chip.state cimport (
    EngineQueue, Processor, ProcessorFields, QueueFields, Semaphore, SemaphoreFields, QueueEntry,
    SlotFields, Slots, FORESEEN,
)
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.events cimport EventQueue, Handler
from maiaray.emulator.sim.pointers cimport Address

cdef i64 _SLOTS_AT_A_TIME

cdef class Units(Handler):
    cdef readonly EventQueue events
    cdef QueueEntry spare
    cdef Semaphore semaphores
    cdef EngineQueue queues
    cdef Processor processors
    cdef Numbers words
    cdef readonly i64 semaphore_count, queue_count, processor_count
    cdef i64 word_count, queue_depth, _room_bytes
    cdef readonly object listing
    cdef list _slot_runs

    @cython.locals(code=Code, lane=i64, size_bytes=i64, whole_bytes=i64, first_word=i64, first_queue=i64, number=i64)
    cdef object install(self, listing)
    cdef object add_slots(self)
    @cython.locals(address=size_t)
    cdef object free_slots(self)
    cdef void _free(self, QueueEntry first) noexcept
    cpdef i64 count(self, i64 semaphore) except? -1
    @cython.locals(code=Code)
    cdef tuple locate(self, Processor processor)
