from cpython.bytearray cimport PyByteArray_AS_STRING, PyByteArray_Resize
from libc.stdint cimport int32_t, uint8_t
from maiaray.emulator.sim.clock cimport i64

cdef struct RecordFields:
    i64 cable, order, arrival_ps, tail_ps, message, first, size_bytes, sent_ps, landed_ps, received
    int32_t source, target, sender, receiver, count, entropy, echo
    uint8_t kind, priority, flags, unused

ctypedef RecordFields* PacketRecord

cdef inline PacketRecord add_record(bytearray records) except NULL:
    cdef Py_ssize_t size_bytes = len(records)
    PyByteArray_Resize(records, size_bytes + sizeof(RecordFields))
    return <PacketRecord>(PyByteArray_AS_STRING(records) + size_bytes)

cdef inline PacketRecord first_record(bytes records) except NULL:
    return <PacketRecord><char*>records
