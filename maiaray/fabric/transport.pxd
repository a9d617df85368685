cimport cython
from maiaray.chip.engines cimport Chip, NetworkPort
from maiaray.chip.rows cimport Slot
from maiaray.fabric.links cimport Bundle
from maiaray.fabric.outlook cimport Outlook
from maiaray.fabric.packets cimport Packet
from maiaray.sim.clock cimport i64
from maiaray.sim.events cimport EventQueue, event_order

cdef i64 _ADDRESS, _DATA, _ACKNOWLEDGEMENT, _ARRIVAL_PHASE, _TRANSMIT_PHASE, _NEVER_PS

@cython.final
cdef class Transfer:
    cdef readonly Slot slot
    cdef readonly bint sending
    cdef readonly i64 message, order, packets, handled, promised
    cdef readonly i64 addressed_ps, next_write_ps, delivered_ps
    cdef bytes content

cdef class Nic(NetworkPort):
    cdef readonly Chip chip
    cdef object system
    cdef Outlook outlook
    cdef dict[object, Nic] nics
    cdef public list outbox
    cdef EventQueue events
    cdef i64 handler, chips, channels, startup_ps, latency_ps, payload_bytes, loopback_width
    cdef readonly i64 posted, emitted, arrivals, sent_bytes
    cdef readonly dict[object, Bundle] bundles
    cdef readonly dict[object, Transfer] transfers
    cdef dict messages_before, addresses, arriving

    @cython.locals(before=i64, transfer=Transfer)
    cdef object post(self, Slot slot, i64 channel, bint sending)
    cpdef object deliver(self, Packet packet)
    cdef object fire(self, i64 argument)
    cdef object _addressed(self, Transfer send, Packet address)
    cdef object _write_at(self, Transfer send, i64 time_ps)
    @cython.locals(count=i64, offset=i64, size=i64)
    cdef object _write(self, Transfer send)
    cdef object _arrive(self, Packet packet)
    cdef object _await(self, Transfer transfer)
    cdef i64 _control(self, i64 kind, Transfer receive, i64 ready_ps) except -1
    cdef object _emit(self, i64 kind, Transfer transfer, i64 arrival_ps, i64 offset, i64 size, bytes payload)
    cdef object _record(self, Transfer send)
    cdef Bundle _bundle(self, Slot slot)
    cdef object _schedule(self, i64 time_ps, i64 order, i64 argument)
    cdef i64 _key(self, i64 peer, i64 message, bint sending) except -1
