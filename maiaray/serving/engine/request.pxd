cimport cython
from maiaray.serving.engine.kv_cache cimport Lease
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class Request:
    cdef readonly i64 number, session, arrival_ns, input_tokens, output_tokens, made_tokens
    cdef public list chain
    cdef public Lease lease
    cdef public i64 computed, chunk, drafts, admitted_ns, first_token_ns
    cdef public i64 hit_tokens, restored_tokens, preemptions, restarts
    cdef public i64 prefill_replica, decode_replica
