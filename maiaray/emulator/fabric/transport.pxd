cimport cython
from maiaray.emulator.chip.engines cimport Chip, NetworkPort
from maiaray.emulator.chip.state cimport QueueEntry
from maiaray.emulator.fabric.flows cimport Connection, Flow
from maiaray.emulator.fabric.transfers cimport Stream, Transfer
from maiaray.emulator.fabric.network cimport Network
from maiaray.emulator.fabric.arrival_bounds cimport ArrivalBounds
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.fabric.recording cimport record_flow, record_message
from maiaray.emulator.fabric.signals cimport Signals
from maiaray.emulator.sim.bandwidth cimport book_route, contend
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address, prefetch_item

cdef i64 _DATA, _ACKNOWLEDGEMENT, _ADDRESS, _INCREMENT, _NEVER_PS
cdef i64 _ARRIVE, _WAKE, _READY, _FINISH, _DATA_TIMER

cdef class Nic(Signals):
    cdef ArrivalBounds outlook
    cdef i64 ranks, channels, own_channels
    cdef dict[object, Stream] streams
    cdef dict[object, Transfer] unreceipted
    cdef Stream outgoing, incoming

    cdef object post_receive(self, Chip owner, QueueEntry slot, i64 channel)
    @cython.locals(connection=Connection, stream=Stream)
    cdef object post_send(self, Chip owner, QueueEntry slot, i64 channel)
    cdef int deliver(self, Packet packet) except -1
    @cython.locals(handle=i64)
    cdef void preview(self, i64 argument) noexcept
    cdef void warm(self) noexcept
    cdef int arrive(self, Packet packet) except -1
    @cython.locals(receive=Transfer)
    cdef int handle(self, i64 kind, i64 number) except -1
    cdef object all_written(self, Transfer send)
    cdef object _send_address(self, Transfer receive)
    cdef list[Transfer] _open_transfers(self)
    @cython.locals(stream=Stream)
    cdef Stream _stream(self, Stream likely, i64 peer, i64 channel)
    cdef object _post(self, Transfer transfer, Chip owner, QueueEntry slot)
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
    cdef int _release(self, Transfer transfer) except -1
    cdef object _sample(self, Flow flow)
    cdef object _contend(self, QueueEntry slot, i64 change)
    cdef object _await(self, Transfer transfer)
    cdef object _transfer_at(self, Transfer transfer, i64 time_ps, i64 kind)
    cdef i64 _timer(self, i64 sender, i64 message) except -1

cdef class NicPort(NetworkPort):
    cdef Nic nic
    cdef Chip owner
    cdef i64 first_channel

    cdef int post(self, QueueEntry slot, i64 channel, bint sending) except -1
    cdef object signal(self, i64 peer, i64 semaphore, i64 amount)
