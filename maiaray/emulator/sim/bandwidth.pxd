cimport cython
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.events cimport EventQueue
from maiaray.emulator.sim.resource_structs cimport (
    Hop, HopFields, Resource, ResourceFields, Route, RouteFields, book, hops
)

cdef class Bandwidth:
    cdef EventQueue _events
    cdef dict _resources

    @cython.locals(resource=Resource)
    cdef Resource resource(self, spec) except NULL
    @cython.locals(at=i64)
    cdef Route lay(self, path) except NULL

@cython.locals(share_bytes=i64)
cdef i64 book_route(Route route, i64 earliest_ps, i64 size_bytes, i64 reshaped_bytes) except -1
cdef int contend(Route route, i64 priority, i64 change) except -1
@cython.locals(until_ps=i64)
cdef i64 yield_until_ps(Route route, i64 priority) except -1
