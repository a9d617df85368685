cimport cython
from maiaray.sim.bandwidth cimport Bandwidth
from maiaray.sim.clock cimport i64
from maiaray.sim.events cimport EventQueue
from maiaray.sim.resources cimport Resource, Route

@cython.final
cdef class Roads(Bandwidth):
    cdef readonly object interconnect
    cdef readonly bint stacks_apart
    cdef dict _routes

    @cython.locals(key=i64)
    cdef Route route(self, i64 mover, i64 lane, i64 source, i64 target) except NULL
