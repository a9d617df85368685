from libc.stdint cimport int32_t, uint8_t
from maiaray.emulator.sim.clock cimport duration_ps, i64

cdef struct ResourceFields:
    i64 free_ps, carried_bytes, last_bytes, last_ps, bytes_per_s
    bint outer
    int32_t[8] contenders

ctypedef ResourceFields* Resource

cdef struct HopFields:
    Resource resource
    int32_t parts, whole

ctypedef HopFields* Hop

cdef struct RouteFields:
    i64 latency_ps, outer_latency_ps, slowest_bytes_per_s
    int32_t count
    uint8_t reshapes, to_host, held_outside

ctypedef RouteFields* Route

cdef inline Hop hops(Route route) noexcept:
    return <Hop>(route + 1)

cdef inline i64 carry_ps(Resource resource, i64 size_bytes) except -1:
    if size_bytes != resource.last_bytes:
        resource.last_ps = duration_ps(size_bytes, resource.bytes_per_s)
        resource.last_bytes = size_bytes
    return resource.last_ps

cdef inline i64 book(Resource resource, i64 earliest_ps, i64 size_bytes) except -1:
    resource.free_ps = max(resource.free_ps, earliest_ps) + carry_ps(resource, size_bytes)
    resource.carried_bytes += size_bytes
    return resource.free_ps
