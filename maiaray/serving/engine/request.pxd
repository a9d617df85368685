cimport cython
from maiaray.serving.engine.kv_cache cimport Lease
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class Request:
    cdef readonly i64 number, session, input_tokens, output_tokens, made_tokens
    cdef public list chain, prompt, tokens
    cdef public Lease lease
    cdef public i64 computed, chunk, drafts, streamed, scheduler, arrival_ns, admitted_ns, first_token_ns
    cdef public i64 hit_tokens, restored_tokens, preemptions, restarts
    cdef public i64 prefill_replica, decode_replica, transfer_ns, transfer_bytes
