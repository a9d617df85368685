cimport cython
from maiaray.serving.engine.event_loop cimport EventLoop
from maiaray.emulator.sim.clock cimport i64

@cython.final
cdef class Flow:
    cdef readonly object cost
    cdef readonly double left_bytes, bytes_per_ns
    cdef readonly bint lost
    cdef object _on_landing

@cython.final
cdef class Flows:
    cdef EventLoop _loop
    cdef list _flows
    cdef i64 _since_ns, _edition

    cpdef Flow start(self, object cost, object on_landing)
    cpdef object reroute(self, Flow flow, object cost)
    @cython.locals(flow=Flow)
    cdef object _advance(self)
    @cython.locals(first=Flow, flow=Flow)
    cdef object _share(self)
    @cython.locals(flow=Flow)
    cdef object _fill_links(self)
    cpdef object _drain(self, Flow flow, i64 edition)
