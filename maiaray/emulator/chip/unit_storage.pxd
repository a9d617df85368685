cimport cython
from libc.string cimport memset
from maiaray.emulator.chip.packed_microcode cimport PackedMicrocode
from maiaray.emulator.chip.microcode_structs cimport Numbers
from maiaray.emulator.chip.state_structs cimport (
    QueueState, Processor, ProcessorFields, QueueFields, SemaphoreState, SemaphoreFields, QueueEntry,
    EntryFields, Entries, PREFETCH_RING,
)
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.events cimport EventQueue, Handler
from maiaray.emulator.sim.pointers cimport GUARD_BYTES, Address, poison, unpoison

cdef i64 _ENTRIES_AT_A_TIME

cdef class UnitStorage(Handler):
    cdef readonly EventQueue events
    cdef QueueEntry spare
    cdef SemaphoreState semaphores
    cdef QueueState queues
    cdef Processor processors
    cdef readonly i64 semaphore_count, queue_count, processor_count
    cdef i64 queue_depth, _room_bytes
    cdef size_t _room, _unused
    cdef readonly object executable
    cdef list _entry_runs

    @cython.locals(code=PackedMicrocode, lane=i64, word_bytes=i64, first_queue=i64, number=i64)
    cdef object install(self, executable)
    cdef object add_entries(self)
    @cython.locals(address=size_t)
    cdef object free_entries(self)
    cdef object _reserve(self, i64 size_bytes)
    cdef Address _carve(self, i64 size_bytes) except NULL
    cdef void _free(self, QueueEntry first) noexcept
    cpdef i64 count(self, i64 semaphore) except? -1
    @cython.locals(code=PackedMicrocode)
    cdef tuple locate(self, Processor processor)
