cimport cython
from maiaray.chip.engines cimport Chip, NetworkPort
from maiaray.chip.rows cimport Slot
from maiaray.fabric.flows cimport Connection, Flow
from maiaray.fabric.transfers cimport Stream, Transfer
from maiaray.fabric.network cimport Network
from maiaray.fabric.outlook cimport Outlook
from maiaray.fabric.packets cimport Packet
from maiaray.fabric.recording cimport record_flow, record_message
from maiaray.fabric.signals cimport Signals
from maiaray.sim.clock cimport i64

cdef i64 _DATA, _ACKNOWLEDGEMENT, _ADDRESS, _INCREMENT, _NEVER_PS
cdef i64 _WAKE, _READY, _FINISH, _DATA_TIMER

cdef class Nic(Signals):
    cdef Outlook outlook
    cdef i64 ranks, channels, own_channels
    cdef dict[object, Stream] streams
    cdef dict[object, Transfer] unreceipted
    cdef Stream outgoing, incoming

    cdef object post_receive(self, Chip owner, Slot slot, i64 channel)
    @cython.locals(connection=Connection, stream=Stream)
    cdef object post_send(self, Chip owner, Slot slot, i64 channel)
    cdef object deliver(self, Packet packet)
    cdef object arrive(self, Packet packet)
    @cython.locals(receive=Transfer)
    cdef object handle(self, i64 kind, i64 number)
    cdef object all_written(self, Transfer send)
    cdef object _send_address(self, Transfer receive)
    cdef list[Transfer] _open_transfers(self)
    @cython.locals(stream=Stream)
    cdef Stream _stream(self, Stream likely, i64 peer, i64 channel)
    cdef object _post(self, Transfer transfer, Chip owner, Slot slot)
    cdef Transfer _half(self, Stream stream, i64 peer, i64 message)
    @cython.locals(stream=Stream)
    cdef object _take_address(self, Packet packet)
    cdef object _meet(self, Stream stream, Transfer send)
    @cython.locals(ours=bint)
    cdef Transfer _named(self, i64 handle, Packet packet, bint sending)
    @cython.locals(connection=Connection)
    cdef object _start_writing(self, Transfer send)
    @cython.locals(receive=Transfer)
    cdef object _land(self, Packet packet)
    cdef object _store(self, Transfer receive, Packet packet)
    @cython.locals(connection=Connection)
    cdef object _take_acknowledgement(self, Packet answer)
    @cython.locals(connection=Connection)
    cdef object _finish(self, Transfer send)
    cdef object _sample(self, Flow flow)
    cdef object _contend(self, Slot slot, i64 change)
    cdef object _await(self, Transfer transfer)
    cdef object _transfer_at(self, Transfer transfer, i64 time_ps, i64 kind)
    cdef i64 _timer(self, i64 sender, i64 message) except -1

cdef class Doorway(NetworkPort):
    cdef Nic nic
    cdef Chip owner
    cdef i64 first_channel

    cdef object post(self, Slot slot, i64 channel, bint sending)
    cdef object signal(self, i64 peer, i64 semaphore, i64 amount)
