cimport cython
from maiaray.emulator.chip.engines cimport Chip, NetworkPort
from maiaray.emulator.chip.state_structs cimport QueueEntry
from maiaray.emulator.fabric.flows cimport Connection, Flow
from maiaray.emulator.fabric.transfers cimport MessageStream, NicTransfer
from maiaray.emulator.fabric.network cimport PacketNetwork
from maiaray.emulator.fabric.arrival_bounds cimport ArrivalBounds
from maiaray.emulator.fabric.packets cimport Packet
from maiaray.emulator.fabric.recording cimport record_flow, record_message
from maiaray.emulator.fabric.remote_signals cimport Signals
from maiaray.emulator.sim.clock cimport i64
from maiaray.emulator.sim.pointers cimport Address, prefetch_item

cdef i64 _DATA, _ACKNOWLEDGEMENT, _ADDRESS, _INCREMENT, _NEVER_PS
cdef size_t _PEER_SLOTS
cdef i64 _ARRIVE, _WAKE, _READY, _FINISH, _DATA_TIMER

cdef class Nic(Signals):
    cdef ArrivalBounds bounds
    cdef i64 ranks, channels, own_channels
    cdef dict[object, MessageStream] streams
    cdef dict[object, NicTransfer] unreceipted
    cdef MessageStream outgoing, incoming
    cdef Address[127] _by_peer  # _PEER_SLOTS

    @cython.final
    cdef object post_receive(self, Chip owner, QueueEntry entry, i64 channel)
    @cython.locals(connection=Connection, stream=MessageStream)
    @cython.final
    cdef object post_send(self, Chip owner, QueueEntry entry, i64 channel)
    cdef int deliver(self, Packet packet) except -1
    cdef void preview(self, i64 argument) noexcept
    cdef void preview_further(self, i64 argument) noexcept
    @cython.final
    cdef inline i64 _handle_in(self, i64 argument) noexcept
    cdef void warm(self) noexcept
    cdef int arrive(self, Packet packet) except -1
    @cython.locals(receive=NicTransfer)
    cdef int handle(self, i64 kind, i64 number) except -1
    cdef object all_written(self, NicTransfer send)
    @cython.final
    cdef object _send_address(self, NicTransfer receive)
    cdef list[NicTransfer] _open_transfers(self)
    @cython.locals(stream=MessageStream, slot=size_t)
    @cython.final
    cdef MessageStream _stream(self, MessageStream likely, i64 peer, i64 channel)
    @cython.final
    cdef object _post(self, NicTransfer transfer, Chip owner, QueueEntry entry)
    @cython.final
    cdef NicTransfer _half(self, MessageStream stream, i64 peer, i64 message)
    @cython.locals(stream=MessageStream)
    @cython.final
    cdef object _take_address(self, Packet packet)
    @cython.final
    cdef object _meet(self, MessageStream stream, NicTransfer send)
    @cython.locals(ours=bint)
    @cython.final
    cdef NicTransfer _named(self, i64 handle, Packet packet, bint sending)
    @cython.locals(connection=Connection)
    @cython.final
    cdef object _start_writing(self, NicTransfer send)
    @cython.locals(receive=NicTransfer)
    @cython.final
    cdef object _land(self, Packet packet)
    @cython.final
    cdef object _store(self, NicTransfer receive, Packet packet)
    @cython.locals(connection=Connection)
    @cython.final
    cdef object _take_acknowledgement(self, Packet answer)
    @cython.locals(connection=Connection)
    @cython.final
    cdef object _finish(self, NicTransfer send)
    @cython.final
    cdef int _release(self, NicTransfer transfer) except -1
    @cython.final
    cdef object _sample(self, Flow flow)
    @cython.final
    cdef object _contend(self, NicTransfer transfer, i64 change)
    @cython.final
    cdef object _await(self, NicTransfer transfer)
    @cython.final
    cdef object _transfer_at(self, NicTransfer transfer, i64 time_ps, i64 kind)
    @cython.final
    cdef i64 _timer(self, i64 sender, i64 message) except -1

cdef class NicPort(NetworkPort):
    cdef Nic nic
    cdef Chip owner
    cdef i64 first_channel

    cdef int post(self, QueueEntry entry, i64 channel, bint sending) except -1
    cdef object signal(self, i64 peer, i64 semaphore, i64 amount)
