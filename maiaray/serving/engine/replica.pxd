cimport cython
from maiaray.serving.costs.steps cimport StepCosts
from maiaray.serving.engine.batch_scheduler cimport BatchScheduler
from maiaray.serving.engine.event_loop cimport EventLoop
from maiaray.serving.engine.step_log cimport StepLog
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class Replica:
    cdef readonly i64 number, steps, busy_ns
    cdef readonly double energy_j
    cdef readonly list groups
    cdef readonly StepLog log
    cdef public object stepper, on_room, on_stepped
    cdef public double host_ns, sequence_ns
    cdef EventLoop _loop
    cdef object _on_leaving, _begin, _end
    cdef list _works
    cdef i64 _start_ns, _end_ns
    cdef double _step_j
    cdef bint _woken

    cpdef object wake(self)
    @cython.locals(now_ns=i64, rows=i64, sequences=i64, group=BatchScheduler, time_ns=double,
                   costs=StepCosts)
    cpdef object begin_step(self)
    @cython.locals(now_ns=i64, group=BatchScheduler, decodes=i64, prefill_tokens=i64, made=i64,
                   waiting=i64, running=i64, used=i64, left=i64)
    cpdef object end_step(self)
