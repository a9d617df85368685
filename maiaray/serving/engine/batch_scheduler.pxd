cimport cython
from maiaray.serving.engine.kv_cache cimport KvCache
from maiaray.serving.engine.request cimport Request
from maiaray.serving.costs.step_shape cimport StepShape
from maiaray.emulator.sim.random_hash cimport scramble
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class BatchScheduler:
    cdef readonly i64 number, decodes, prefill_tokens, made_tokens, hit_tokens, wake_ns
    cdef public i64 expected, requests
    cdef readonly KvCache cache
    cdef readonly StepShape work
    cdef readonly list queue, batch, stepping, evicted
    cdef object _scheduler
    cdef bint _prefills, _decodes
    cdef i64 _seed, _max_batch, _chunk_tokens, _speculate, _acceptance

    cpdef i64 used_tokens(self) except -1
    cpdef object enqueue(self, Request request)
    @cython.locals(present=i64, request=Request, tokens=i64)
    cpdef object admit(self)
    @cython.locals(request=Request, roomy=bint, prefilling=bint, position=i64)
    cpdef object begin_step(self, i64 now_ns)
    @cython.locals(request=Request, made=bint, accepted=i64)
    cpdef list end_step(self, i64 now_ns)
    @cython.locals(request=Request, place=i64, count=i64, left=i64, tokens=i64)
    cdef bint _find_room_for_decodes(self) except -1
    @cython.locals(request=Request, budget=i64, place=i64, left=i64, ready_ns=i64)
    cdef object _add_prefills(self, i64 now_ns, bint admitting)
    @cython.locals(request=Request)
    cdef bint _take_next(self, i64 now_ns) except -1
    @cython.locals(stream=i64, count=i64)
    cdef i64 _accepted(self, Request request) except -1

cdef i64 _known(Request request) except -1
