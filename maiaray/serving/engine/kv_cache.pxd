cimport cython
from maiaray.serving.engine.block_pool cimport BlockList, BlockPool
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class Run:
    cdef readonly object key
    cdef readonly BlockList blocks
    cdef readonly i64 holders, ready_ns
    cdef readonly bint on_host

@cython.final
cdef class Lease:
    cdef readonly list chain, runs
    cdef readonly BlockList own
    cdef readonly i64 shared_blocks, room_tokens, hit_tokens, restored_tokens
    cdef readonly i64 ready_ns, settled, next_end

@cython.final
cdef class KvCache:
    cdef readonly i64 block_tokens, idle_blocks, clear_ns
    cdef readonly BlockPool hbm, host
    cdef readonly dict runs
    cdef readonly bint was_full
    cdef bint _numbered
    cdef BlockList _advanced
    cdef object _swap, _idle, _spilled
    cdef i64 _stale_blocks, _stale_run_blocks

    @cython.locals(tokens=i64)
    cpdef i64 matched_tokens(self, list chain) except -1
    @cython.locals(size=i64, hit_blocks=i64, wanted=i64, whole=i64, most=i64, end=i64, run=Run,
                   r=Run, lease=Lease)
    cpdef Lease lease(self, list chain, i64 tokens, i64 spare_blocks)
    @cython.locals(count=i64)
    cpdef bint grow(self, Lease lease, i64 tokens) except -1
    cdef bint grow_together(self, i64 count) except -1
    @cython.locals(count=i64)
    cdef object catch_up(self, Lease lease, i64 tokens)
    @cython.locals(count=i64, copies=i64, run=Run)
    cpdef object share(self, Lease lease, i64 computed)
    @cython.locals(run=Run)
    cpdef object release(self, Lease lease)
    cdef object _hold(self, Run run)
    @cython.locals(run=Run, size=i64)
    cdef object _make_room(self, i64 count)
    @cython.locals(run=Run, ready_ns=i64)
    cdef object _restore(self, Lease lease)
    cdef object _forget(self, Run run)

@cython.locals(count=i64)
cdef object _rehouse(Run run, BlockPool source, BlockPool target)
cdef i64 _unheld(Run run) except -1
