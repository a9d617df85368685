cimport cython
cimport maiaray.emulator.chip.microcode_structs as ops
from maiaray.emulator.chip.control_processor cimport reach_row
from maiaray.emulator.chip.engines cimport Chip
from maiaray.emulator.chip.microcode_structs cimport MicroStep, MicroStepFields
from maiaray.emulator.chip.packed_microcode cimport PackedMicrocode
from maiaray.emulator.chip.state_structs cimport (
    BURST, FINISH, FIRST_SIGNAL, WAKE, Processor, QueueEntry, QueueState,
)
from maiaray.emulator.fast_forward.walk cimport StateWalk
from maiaray.emulator.sim.arena cimport Arena
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.event_struct cimport Event
from maiaray.emulator.sim.resource_structs cimport Resource

cdef i64 _PLACES, _METERS, _NO_THRESHOLD

@cython.final
cdef class ChipWalk:
    cdef StateWalk walk
    cdef readonly list progress
    cdef readonly dict operation_steps, identity_steps, semaphore_steps
    cdef Arena _arena
    cdef MicroStep _term
    cdef Chip _chip
    cdef list _labels
    cdef i64[::1] _next, _last, _is_settled, _counts, _growth, _totals, _issues, _waits

    cdef object glance(self, Chip chip)
    cdef object visit(self, Chip chip, outline)
    @cython.locals(moves=bint)
    cdef object visit_event(self, Event event, i64 order_step)
    @cython.locals(place=i64)
    cdef object visit_reference(self, QueueEntry entry)
    @cython.locals(code=PackedMicrocode, loop=i64, load=i64, moving=i64, turns=i64, registers=bytes)
    cdef i64 _visit_processor(self, Processor processor, outline) except? -2
    @cython.locals(depth=i64, cursor=i64, first=i64, rotation=i64, register=i64, place=i64)
    cdef object _visit_cursors(self, Processor processor, list rings, list slots, bint moves)
    @cython.locals(at=i64, first=i64, last=i64, place=i64, length=i64, other=i64, period=i64)
    cdef object _visit_semaphores(self)
    @cython.locals(depth=i64, tickets=i64, first=i64, register=i64, ticket=i64)
    cdef object _visit_tickets(self, Processor processor, outline, bint moves)
    @cython.locals(each=i64)
    cdef object _visit_queue(self, QueueState queue)
    @cython.locals(alike=i64, _=i64)
    cdef object _visit_backlog(self, QueueState queue, QueueEntry last_started, i64 drained, i64 step)
    @cython.locals(each=i64, at=i64, moves=bint)
    cdef int _visit_entry(self, QueueEntry entry, bint started, i64 step) except -1
    cdef int _visit_work(self, QueueEntry entry, bint started, bint moves) except -1
    @cython.locals(address=size_t)
    cdef object _visit_totals(self)
    cdef i64 _renamed(self, i64 at, bint moves) except -1
    cdef inline i64 _earlier_count(self, i64 at) except? -1
    cdef inline i64 _advanced(self, i64 at, i64 threshold) except? -1
    @cython.locals(code=PackedMicrocode, registers=i64)
    cdef object _renew_terms(self, Processor processor)
