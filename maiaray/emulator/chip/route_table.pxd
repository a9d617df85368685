cimport cython
from maiaray.emulator.sim.bandwidth cimport Bandwidth
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.events cimport EventQueue
from maiaray.emulator.sim.resource_structs cimport Resource, Route

@cython.final
cdef class RouteTable(Bandwidth):
    cdef readonly object interconnect
    cdef readonly bint stacks_apart
    cdef dict _routes

    @cython.locals(key=i64)
    cdef Route route(self, i64 mover, i64 lane, i64 source, i64 target) except NULL
