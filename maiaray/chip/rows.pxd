cimport cython
from libc.stdint cimport int32_t
from maiaray.sim.bandwidth cimport Route
from maiaray.sim.clock cimport i64
from maiaray.sim.pointers cimport prefetch_lines

@cython.final
cdef class Row:
    cdef public i64 index, action, queue, active, valid, work, source_place, target_place, peer, path
    cdef public i64 operation, waits, signals, register, jump, priority, local_bytes, effort, meter
    cdef public bint halts, reads_hbm, writes_hbm, drains, on_tensor_unit, control_only
    cdef public i64[2] wait_semaphore, wait_threshold, wait_decrement, wait_contested
    cdef public i64[2] signal_semaphore, signal_increment, signal_remote
    cdef public list numbers, accesses, indexed

# A chip's full queues are about as large as a core's cache, so this is small and in order of use.
@cython.final
@cython.no_gc
cdef class Slot:
    cdef readonly Row row
    cdef readonly Slot later
    cdef readonly int32_t index, queue
    cdef readonly bint active, done
    cdef readonly i64 issued_ps
    cdef readonly int32_t[2] wait_semaphore, signal_semaphore
    cdef readonly i64[2] wait_threshold, wait_decrement
    cdef readonly i64 start_ps, due_ps, released_by, identity, work
    cdef readonly int32_t peer, operation
    cdef readonly object values
    cdef list indexed
    cdef readonly i64[2] signal_increment, signal_due_ps
    cdef readonly Route route
    cdef readonly i64 path, unmoved_bytes, unmoved_local_bytes
    cdef readonly i64 outer_ps, resumed_by

    cdef object copy_timing(self, Slot other)

cdef inline void prefetch_later(Slot slot, int lines) noexcept:
    prefetch_lines(<void*>slot.later, lines)
