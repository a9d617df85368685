cimport cython
from maiaray.emulator.fabric.network cimport Port
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.random_hash cimport scramble

cdef i64 _ALIKE_FLOWS, _FIRST_LINK, _RANK_BITS, _DRAW_BITS, _DRAW_MASK

@cython.final
cdef class ParallelLinks:
    cdef Port port
    cdef i64 busy_until_ps, only_flow, even_ps, spare, spare_last_ps, spare_entropy
    cdef i64 planes, links_per_plane, nic_links_per_plane, stream
    cdef dict turns
    cdef i64[::1] free_ps

    @cython.locals(flow=i64, spare_ps=i64, rounds=i64, rest=i64, end_ps=i64)
    cdef i64 book(self, Packet packet, i64 last_ps) except -1
    @cython.locals(link=i64)
    cdef int _separate_links(self) except -1
    @cython.locals(link=i64)
    cdef i64 _book_rounds(self, i64 arrival_ps, i64 took_ps) except -1
    @cython.locals(
        turn=i64, flows=i64, draw=i64, place=i64, end_ps=i64, first=i64, number=i64, plane=i64,
        link=i64, at=i64, free_ps=i64, run=i64, start=i64, end=i64, each=i64, took_ps=i64,
        taken=i64,
    )
    cdef i64 _book_rest(self, i64 flow, i64 entropy, i64 count, i64 arrival_ps, i64 last_ps) except -1
