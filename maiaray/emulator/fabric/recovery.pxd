cimport cython
from maiaray.emulator.fabric.egress cimport Egress
from maiaray.emulator.fabric.flows cimport Connection, Flow
from maiaray.emulator.fabric.transfers cimport NicTransfer
from maiaray.emulator.fabric.network cimport PacketNetwork
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.sim.clock cimport i64

cdef i64 _DATA_TIMER, _WAITING, _DIRECT, _SWITCHED, _THERE
cdef i64 _BITMAP_BITS, _TRIES_PER_DOUBLING, _MOST_DOUBLINGS, _TRIES_IF_CUT, _TRIES_IF_LOSSY

cdef class Recovery(Egress):
    cdef i64 timeout_ps, longest_wait_ps, most_tries
    cdef readonly i64 retransmits
    cdef readonly set unreached

    cdef i64 backoff_ps(self, i64 round_trip_ps, i64 tries) except -1
    cdef bint gives_up(self, i64 peer, i64 tries) except -1
    cdef object track(self, Flow flow, NicTransfer send, i64 first)
    @cython.locals(send=NicTransfer, first=i64)
    cdef object retry(self, Flow flow, i64 position)
    @cython.locals(send=NicTransfer, first=i64, sent_ps=i64)
    cdef object expire(self, Flow flow)
    @cython.locals(word=i64, there=i64, back=i64)
    cdef i64 bitmap_word(self, NicTransfer receive, i64 first) except? -1
    @cython.locals(back=i64, state=i64)
    cdef object settle(self, NicTransfer send, Connection connection, Packet answer)
    cdef object _arm(self, Flow flow, i64 sent_ps)
    cdef i64 _size_bytes(self, NicTransfer send, i64 first) except? -1
