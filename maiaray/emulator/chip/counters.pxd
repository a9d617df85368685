cimport cython
from libc.string cimport memset
from maiaray.emulator.chip.microcode_structs cimport COMPUTE, Numbers, value_of
from maiaray.emulator.chip.state_structs cimport Processor, QueueEntry
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.events cimport EventQueue
from maiaray.emulator.trace.records cimport WordBuffer

cdef i64 _METERS, _ISSUES, _OPERAND_BYTES, _TENSOR_CYCLES, _VECTOR_CYCLES, _OPERATION_WIDTH

@cython.final
cdef class Counters:
    cdef Numbers _meters, _operations
    cdef i64 _operation_count, _room, _places
    cdef EventQueue _events

    cdef object take_operations(self, i64 chip, WordBuffer words)
    cdef object add_operation(self, i64 operation, i64[::1] other)
    cdef object copy(self, Counters other)
    cpdef object share_meters(self, Counters other)
    cdef object begin(self, i64 operations)
    cdef int note_compute(self, QueueEntry entry, Processor processor) except -1
    cdef int note_issues(self, Processor processor) except -1
    @cython.locals(multiplied=bint, on_tensor_unit=bint)
    cdef int note_end(self, QueueEntry entry, i64 end_ps) except -1
    cdef inline Numbers _words_of(self, i64 operation) except NULL
