cimport cython
from maiaray.serving.engine.batch_scheduler cimport BatchScheduler
from maiaray.serving.engine.event_loop cimport EventLoop
from maiaray.serving.engine.kv_cache cimport Lease
from maiaray.serving.engine.request cimport Request
from maiaray.serving.engine.transfer_flows cimport Flow, Flows
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class _Transfer:
    cdef readonly Request request
    cdef readonly BatchScheduler source, target
    cdef readonly Lease lease
    cdef readonly Flow flow
    cdef i64 left_ns

@cython.final
cdef class KvTransfer:
    cdef readonly double energy_j
    cdef readonly i64 held_back
    cdef readonly dict _transfers
    cdef EventLoop _loop
    cdef Flows _flows
    cdef object _executor, _ranks, _on_landed, _outboxes

    @cython.locals(transfer=_Transfer)
    cpdef object begin(self, Request request, BatchScheduler source, BatchScheduler target)
    @cython.locals(transfer=_Transfer)
    cpdef object admit(self, BatchScheduler target)
    cdef object _drop(self, _Transfer transfer)
    @cython.locals(transfer=_Transfer)
    cdef object _send(self, BatchScheduler source)
    cdef object _cost(self, _Transfer transfer)
    cpdef object _land(self, _Transfer transfer)
