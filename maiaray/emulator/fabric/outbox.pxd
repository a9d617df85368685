cimport cython
from maiaray.emulator.fabric.packet_struct cimport PacketRecord, add_record
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.sim.clock cimport i64

cdef i64 _SWITCHED, _MARKED, _HAS_PAYLOAD, _NEVER_PS

@cython.final
cdef class Outbox:
    cdef readonly bytearray records
    cdef readonly list payloads
    cdef readonly i64 first_arrival_ps

    cdef int add(self, Packet packet) except -1

cdef int load(Packet packet, PacketRecord record, object payloads) except -1
