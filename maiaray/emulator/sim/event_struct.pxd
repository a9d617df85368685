from libc.stdlib cimport qsort
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address

cdef struct EventFields:
    i64 time_ps, order
    Address handler
    i64 argument

ctypedef EventFields* Event

cdef extern from *:
    """
    #define earlier(time_ps, order, other_ps, other_order) \\
        ((time_ps) < (other_ps) + ((order) < (other_order)))
    """
    bint earlier(i64 time_ps, i64 order, i64 other_ps, i64 other_order) nogil

cdef inline bint precedes(Event event, Event other) noexcept:
    return earlier(event.time_ps, event.order, other.time_ps, other.order)

cdef inline void fill(Event event, i64 time_ps, i64 order, Address handler, i64 argument) noexcept:
    event.time_ps = time_ps
    event.order = order
    event.handler = handler
    event.argument = argument

cdef inline int _compare(const void* event, const void* other) noexcept nogil:
    cdef Event one = <Event>event, two = <Event>other
    return 1 - 2 * earlier(one.time_ps, one.order, two.time_ps, two.order)

cdef inline void sort(Event events, i64 count) noexcept:
    qsort(events, count, sizeof(EventFields), _compare)
