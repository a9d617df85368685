"""A chip's NICs and their receiver-driven transport.

A receive sends its address. A send that has started and holds the address writes its packets.
The receive ends when all have landed, the send when all are acknowledged. The n-th send from one
chip to another on a channel meets the n-th receive there from that chip on that channel.
"""

import cython

from maiaray.emulator.chip.datapath import Datapath
from maiaray.emulator.chip.engines import Chip, NetworkPort
from maiaray.emulator.fabric import packets
from maiaray.emulator.fabric.arrival_bounds import ArrivalBounds
from maiaray.emulator.fabric.flows import Flow
from maiaray.emulator.fabric.network import ARRIVE, DATA_TIMER, FINISH, READY, WAKE, PacketNetwork
from maiaray.emulator.fabric.packets import Packet
from maiaray.emulator.fabric.recording import record_flow, record_message
from maiaray.emulator.fabric.remote_signals import Signals
from maiaray.emulator.fabric.transfers import MessageStream, NicTransfer
from maiaray.emulator.sim.events import NEVER_PS

if not cython.compiled:
    from maiaray.emulator.chip.state_structs import QueueEntry
    from maiaray.emulator.sim.pointers import Address, prefetch_item

_DATA, _ACKNOWLEDGEMENT, _ADDRESS = packets.DATA, packets.ACKNOWLEDGEMENT, packets.ADDRESS
_INCREMENT, _NEVER_PS = packets.INCREMENT, NEVER_PS
_PEER_SLOTS = 127
_ARRIVE, _WAKE, _READY, _FINISH, _DATA_TIMER = ARRIVE, WAKE, READY, FINISH, DATA_TIMER


class Nic(Signals):
    _by_peer: list["Address"]
    """A cache of `streams`, in which a look-up takes four cache misses."""

    def __init__(
        self, network: PacketNetwork, rank: int, datapath: Datapath, bounds: ArrivalBounds
    ) -> None:
        Signals.__init__(self, network, rank, datapath)
        self.bounds = bounds
        self.ranks = len(network.plan.chips)
        self.own_channels = network.plan.system.nic.channels
        self.channels = network.plan.channels
        self.streams: dict[int, MessageStream] = {}
        self.outgoing = self.incoming = MessageStream(-1)
        """The streams used last."""
        self.unreceipted: dict[int, NicTransfer] = {}
        """Receives whose address may have been lost, by the number of their timer."""
        self.chip.port = NicPort(self, self.chip)

    def post_receive(self, owner: Chip, entry: QueueEntry, channel: int) -> None:
        self.incoming = self._stream(self.incoming, entry.peer, channel)
        receive = self.network.new_transfer()
        message = self.incoming.receives * self.channels + channel
        receive.begin(self.rank, entry.peer, False, message)
        self.incoming.receives += 1
        self._post(receive, owner, entry)
        receive.addressed_ps = receive.ready_ps + self.bounds.link_latency_ps
        self._send_address(receive)
        self._await(receive)

    def post_send(self, owner: Chip, entry: QueueEntry, channel: int) -> None:
        stream = self.outgoing = self._stream(self.outgoing, entry.peer, channel)
        send = self._half(stream, entry.peer, stream.sends * self.channels + channel)
        stream.sends += 1
        self._post(send, owner, entry)
        connection = stream.connection
        if connection is None or (
            connection.priority != entry.row.priority or connection.path != entry.path
        ):
            replay_channel = channel if channel >= self.own_channels else 0
            stream.connection = self.connection(
                entry.peer, entry.row.priority, entry.path, replay_channel
            )
        send.connection = stream.connection
        if send.addressed_ps >= 0:
            self._meet(stream, send)
        self._await(send)

    def deliver(self, packet: Packet) -> None:
        """Where nothing is lost, an address or a direct acknowledgement needs no event.

        Its effect depends only on its time, so it may be taken early, or late if not awaited.
        """
        if packet.kind == _DATA and self.network.awaits:
            receive = self.network.transfers[packet.receiver]
            receive.promised += packet.count
        if packet.kind == _ADDRESS and not self.network.lossy:
            self._take_address(packet)
        elif packet.kind == _ACKNOWLEDGEMENT and not (self.network.lossy or packet.switched):
            self._take_acknowledgement(packet)
        else:
            Signals.deliver(self, packet)

    def preview(self, argument: int) -> None:
        prefetch_item(self.network.transfers, self._handle_in(argument), 224)

    def preview_further(self, argument: int) -> None:
        handle = self._handle_in(argument)
        if 0 <= handle < len(self.network.transfers):
            self.network.transfers[handle].warm()

    def _handle_in(self, argument: int) -> int:
        """Of an event's transfer, or -1."""
        kind = argument & 7
        if kind == _ARRIVE:
            packet = cython.cast(Packet, cython.cast(Address, argument))
            if packet.kind <= _ACKNOWLEDGEMENT:
                handle: int = packet.receiver if packet.kind == _DATA else packet.sender
                return handle
        return argument >> 3 if _READY <= kind <= _FINISH else -1

    def warm(self) -> None:
        self.chip.warm()
        self.outgoing.warm()

    def arrive(self, packet: Packet) -> None:
        if packet.kind == _DATA:
            self._land(packet)
        elif packet.kind == _ACKNOWLEDGEMENT:
            self._take_acknowledgement(packet)
        elif packet.kind == _ADDRESS:
            self._take_address(packet)
        elif packet.kind == _INCREMENT:
            self.take_signal(packet)
        else:
            self.unconfirmed.pop(packet.message, None)
            self.unreceipted.pop(packet.message, None)
            self.network.recycle(packet)

    def handle(self, kind: int, number: int) -> None:
        if kind == _WAKE:
            self.wake(number)
        elif kind == _READY:
            self._start_writing(self.network.transfers[number])
        elif kind == _FINISH:
            self._finish(self.network.transfers[number])
        elif kind == _DATA_TIMER:
            self.expire(self.flows[number])
        elif number & 1:
            self.repeat_signal(number)
        elif number in self.unreceipted:
            receive = self.unreceipted.pop(number)
            if not (receive.arrived or self.gives_up(receive.peer, receive.attempts)):
                self._send_address(receive)

    def all_written(self, send: NicTransfer) -> None:
        self._await(send)

    def await_all(self) -> None:
        """Hold the partition's clock before any packet that could still come from another."""
        for transfer in self._open_transfers():
            self._await(transfer)

    def open_sends(self) -> list[tuple[int, int, int, int]]:
        """Source, target, message and the earliest next write, of sends with packets to go."""
        return [
            (self.rank, transfer.peer, transfer.message, transfer.ready_ps)
            for transfer in self._open_transfers()
            if transfer.sending and transfer.written < transfer.packets
        ]

    def _open_transfers(self) -> list[NicTransfer]:
        return [each for each in self.network.transfers if each.rank == self.rank and each.packets]

    def _stream(self, likely: MessageStream, peer: int, channel: int) -> MessageStream:
        key = peer * self.channels + channel
        if likely.key == key:
            return likely
        slot = cython.cast(cython.size_t, peer) % _PEER_SLOTS
        if self._by_peer[slot]:
            likely = cython.cast(MessageStream, self._by_peer[slot])
            if likely.key == key:
                return likely
        stream = self.streams.get(key)
        if stream is None:
            stream = self.streams[key] = MessageStream(key)
            self.events.footprint.add_object(stream)
        self._by_peer[slot] = cython.cast(Address, stream)
        return stream

    def _post(self, transfer: NicTransfer, owner: Chip, entry: QueueEntry) -> None:
        transfer.post(
            owner, entry, max(1, (entry.work + self.payload_bytes - 1) // self.payload_bytes)
        )
        self.events.awaited += 1
        self.order += 1
        transfer.order = self.order
        transfer.ready_ps = self.events.now_ps + self.startup_ps
        if self.can_lose(entry.peer):
            transfer.bitmap = bytearray(transfer.packets)

    def _half(self, stream: MessageStream, peer: int, message: int) -> NicTransfer:
        """A send, made by its instruction or by its address, whichever comes first."""
        send = stream.find(message)
        if send is None:
            send = self.network.new_transfer()
            send.begin(self.rank, peer, True, message)
            stream.hold(send)
        return send

    def _send_address(self, receive: NicTransfer) -> None:
        packet = self.network.take()
        packet.address(_ADDRESS, self.rank, receive.peer, receive.message)
        packet.size_bytes = receive.entry.work
        packet.receiver = receive.handle
        number = self._timer(receive.peer, receive.message)
        if receive.bitmap is not None:
            self.unreceipted[number] = receive
        receive.attempts += 1
        self.send_request(packet, number, receive.attempts - 1)

    def _take_address(self, packet: Packet) -> None:
        peer, message = packet.source, packet.message
        stream = self.outgoing = self._stream(self.outgoing, peer, message % self.channels)
        if message // self.channels >= stream.sends or stream.find(message) is not None:
            send = self._half(stream, peer, message)
            if send.addressed_ps < 0:
                send.addressed_ps = packet.arrival_ps
                send.size_bytes = packet.size_bytes
                send.far_handle = packet.receiver
                if send.packets:
                    self._meet(stream, send)
        if self.can_lose(peer):
            self.send_receipt(packet, self._timer(self.rank, message))
        else:
            self.network.recycle(packet)

    def _meet(self, stream: MessageStream, send: NicTransfer) -> None:
        if send.size_bytes != send.entry.work:
            raise send.owner.executable.source_of(send.entry.row.index).error(
                f"chip {self.rank} sends {send.entry.work} B to chip {send.peer} on "
                f"channel {send.message % self.channels}, but the receive there is for "
                f"{send.size_bytes} B.",
                "mismatch",
            )
        stream.remove(send)
        send.ready_ps = max(send.ready_ps, send.addressed_ps)
        self._transfer_at(send, send.ready_ps, _READY)

    def _named(self, handle: int, packet: Packet, sending: bool) -> NicTransfer | None:
        """None if the packet is a late copy, and its transfer has ended."""
        transfer = self.network.transfers[handle]
        ours = transfer.rank == self.rank and transfer.sending == sending
        if ours and transfer.peer == packet.source and transfer.message == packet.message:
            return transfer
        return None

    def _start_writing(self, send: NicTransfer) -> None:
        entry = send.entry
        if entry.bound:
            send.content = send.owner.running(entry).outgoing()
        self._contend(send, 1)
        connection = send.connection
        assert connection.first is not None
        send.flow = cython.cast(Address, connection.first)
        send.congestion = cython.cast(Address, connection.first.congestion)
        connection.append(send)
        self.send_ready(connection)

    def _land(self, packet: Packet) -> None:
        """Write a train to memory, and turn it into its acknowledgement."""
        packet.landed_ps = self.events.now_ps
        packet.received = -1
        receive = self._named(packet.receiver, packet, False)
        if receive is not None:
            if receive.bitmap is None or not receive.bitmap[packet.first]:
                self._store(receive, packet)
            if receive.bitmap is not None:
                packet.received = self.bitmap_word(receive, packet.first)
            if receive.arrived == receive.packets:
                self._contend(receive, -1)
                receive.owner.complete(receive.entry, receive.delivered_ps)
                self._release(receive)
        packet.kind = _ACKNOWLEDGEMENT
        packet.target = packet.source
        packet.source = self.rank
        packet.echo = packet.entropy
        packet.payload = None
        self.send_control(packet, packet.switched, packet.landed_ps)

    def _store(self, receive: NicTransfer, packet: Packet) -> None:
        entry = receive.entry
        route = entry.route
        if receive.arrived == 0:
            self._contend(receive, 1)
        through_ps = receive.owner.carry(entry, packet.size_bytes)
        packet.landed_ps = max(through_ps, packet.tail_ps) + route.latency_ps
        receive.delivered_ps = max(receive.delivered_ps, packet.landed_ps)
        if packet.payload is not None:
            offset = packet.first * self.payload_bytes
            message = receive.owner.running(entry).message
            assert message is not None
            message[offset : offset + packet.size_bytes] = packet.payload
        if receive.bitmap is not None:
            receive.bitmap[packet.first] = 1
        receive.arrived += packet.count

    def _take_acknowledgement(self, answer: Packet) -> None:
        send = self._named(answer.sender, answer, True)
        if send is None or send.arrived == send.packets:
            self.network.recycle(answer)
            return
        connection = send.connection
        flow = connection.switched if answer.switched else connection.direct
        assert flow is not None
        round_trip_ps = answer.arrival_ps - answer.sent_ps
        send.round_trip_ps = max(send.round_trip_ps, round_trip_ps)
        send.delivered_ps = max(send.delivered_ps, answer.landed_ps)
        send.acknowledged_ps = max(send.acknowledged_ps, answer.arrival_ps)
        if send.bitmap is not None:
            self.settle(send, connection, answer)
        else:
            send.arrived += answer.count
            if flow.windowed:
                flow.in_flight_bytes -= answer.size_bytes
        if send.arrived == send.packets:
            self._transfer_at(send, send.acknowledged_ps, _FINISH)
        if not flow.windowed:
            self.network.recycle(answer)
            return
        flow.round_trip_ps = round_trip_ps
        flow.heard_ps = connection.heard_ps = self.events.now_ps
        connection.silences = 0
        flow.congestion.acknowledged(
            answer.size_bytes,
            answer.marked,
            answer.echo,
            round_trip_ps,
            flow.in_flight_bytes,
            self.events.now_ps,
        )
        self.network.recycle(answer)
        self._sample(flow)
        self.send_ready(connection)

    def _finish(self, send: NicTransfer) -> None:
        connection = send.connection
        direct = connection.direct
        if (
            direct is not None
            and direct is connection.first
            and not direct.windowed
            and send.peer != self.rank
        ):
            direct.round_trip_ps, direct.heard_ps = send.round_trip_ps, self.events.now_ps
            self._sample(direct)
        record_message(send.owner.recorder, self.rank, send, self.channels, self.events.now_ps)
        self._contend(send, -1)
        send.owner.complete(send.entry, self.events.now_ps)
        self._release(send)

    def _release(self, transfer: NicTransfer) -> None:
        self.events.awaited -= 1
        self.network.release(transfer)

    def _sample(self, flow: Flow) -> None:
        """About once in a round trip."""
        now_ps = self.events.now_ps
        if self.network.recorder.keeps_messages and (
            flow.sampled_ps < 0 or abs(now_ps - flow.sampled_ps) >= flow.round_trip_ps
        ):
            flow.sampled_ps = now_ps
            record_flow(self.network.recorder.flows, self.rank, flow, now_ps)

    def _contend(self, transfer: NicTransfer, change: int) -> None:
        if transfer.entry.row.priority:
            transfer.owner.contend(transfer.entry, change)

    def _await(self, transfer: NicTransfer) -> None:
        peer = transfer.entry.peer
        if not (self.network.awaits and self.bounds.is_remote(peer)):
            return
        earliest_ps = _NEVER_PS
        if not transfer.sending:
            if transfer.promised < transfer.packets:
                earliest_ps = self.bounds.data_ps(
                    peer, self.rank, transfer.message, transfer.addressed_ps
                )
        elif transfer.addressed_ps < 0:
            earliest_ps = max(transfer.ready_ps, self.bounds.address_ps(peer))
        elif transfer.arrived < transfer.written == transfer.packets:
            earliest_ps = self.bounds.acknowledgement_ps(peer, transfer.delivered_ps)
        if earliest_ps < _NEVER_PS:
            transfer.entry.due_ps = earliest_ps
            self.network.scheduler.stop_before(earliest_ps)

    def _transfer_at(self, transfer: NicTransfer, time_ps: int, kind: int) -> None:
        """In the order of its posting, since the caller may be another node's event."""
        if time_ps != self.events.now_ps:
            self.require_future(time_ps)
        self.schedule(time_ps, transfer.order, transfer.handle, kind)

    def _timer(self, sender: int, message: int) -> int:
        return (message * self.ranks + sender) * 2


class NicPort(NetworkPort):
    def __init__(self, nic: Nic, owner: Chip) -> None:
        self.nic = nic
        self.owner = owner
        self.first_channel = 0
        self.nic.events.footprint.add_object(self)

    def post(self, entry: QueueEntry, channel: int, sending: bool) -> None:
        if sending:
            self.nic.post_send(self.owner, entry, self.first_channel + channel)
        else:
            self.nic.post_receive(self.owner, entry, self.first_channel + channel)

    def signal(self, peer: int, semaphore: int, amount: int) -> None:
        self.nic.signal(peer, semaphore, amount)
