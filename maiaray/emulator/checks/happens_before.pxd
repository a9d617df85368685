cimport cython
from maiaray.emulator.checks.accesses cimport Accesses
from maiaray.emulator.checks.vector_clocks cimport Clocks
from maiaray.emulator.checks.semaphore_ordering cimport SemaphoreOrdering
from maiaray.emulator.sim.clock cimport i64

cdef i64 _LINKS

@cython.final
cdef class _Round:
    cdef SemaphoreOrdering _ordering
    cdef Accesses _accesses
    cdef Clocks _clocks
    cdef bint _signals_cross
    cdef i64 _first_contested, _first_start
    cdef i64[::1] _slot, _start_slot, _tick, _partner, _receipt, _chip, _end, _next
    cdef i64[::1] _needs, _gives, _last_giver, _messages, _message_number, _users, _clock_of

    cdef object run(self)
    cdef bint _retire(self, i64 instruction) except -1
    cdef bint _retire_message(self, i64 instruction, i64 clock) except -1
    cdef bint _start_through(self, i64 last) except -1
    cdef bint _can_start(self, i64 instruction) except -1
    cdef bint _has_retired(self, i64 instruction) except -1
    cdef object _start(self, i64 instruction)
    cdef object _pass_contested(self, i64 instruction, i64 clock)
    cdef object _touch(self, i64 instruction, i64 clock)
    cdef object _give(self, i64 gate, i64 clock)
    cdef object _use(self, i64 gate, i64 clock)
