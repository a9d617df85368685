cimport cython
from maiaray.sim.bandwidth cimport Route
from maiaray.sim.clock cimport i64

@cython.final
cdef class Row:
    cdef public i64 index, action, queue, active, valid, work, source_place, target_place, peer
    cdef public i64 operation, waits, signals, register, depth, jump, priority, local_bytes, effort, meter
    cdef public bint halts, reads_hbm, writes_hbm, drains, on_tensor_unit, control_only
    cdef public i64[2] wait_semaphore, wait_threshold, wait_decrement, wait_contested
    cdef public i64[2] signal_semaphore, signal_increment, signal_remote
    cdef public list numbers, accesses, indexed

@cython.final
cdef class Slot:
    cdef readonly i64 index, queue, identity, work, peer, operation
    cdef readonly Row row
    cdef readonly Slot later
    cdef readonly bint active, done
    cdef readonly i64[2] wait_semaphore, wait_threshold, wait_decrement
    cdef readonly i64[2] signal_semaphore, signal_increment, signal_due_ps
    cdef readonly i64 issued_ps, start_ps, due_ps, released_by, unmoved_bytes
    cdef readonly i64 unmoved_local_bytes
    cdef list indexed
    cdef readonly Route route
    cdef readonly object values

    cdef object copy_timing(self, Slot other)
