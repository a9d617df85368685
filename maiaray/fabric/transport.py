"""A chip's NICs and their receiver-driven transport.

A receive sends its address. A send that has started and holds the address writes its packets.
The receive ends when the last one has landed, the send when that is acknowledged. The n-th send
from one chip to another on a channel meets the n-th receive there from that chip on that channel.
"""

from maiaray.chip.engines import Chip, NetworkPort
from maiaray.chip.rows import Slot
from maiaray.fabric import packets
from maiaray.fabric.links import Bundle
from maiaray.fabric.outlook import Outlook
from maiaray.fabric.packets import Packet
from maiaray.sim.bandwidth import Resource
from maiaray.sim.events import ARRIVAL_PHASE, NEVER_PS, TRANSMIT_PHASE, event_order
from maiaray.systems.schema import System

_ADDRESS, _DATA, _ACKNOWLEDGEMENT = packets.ADDRESS, packets.DATA, packets.ACKNOWLEDGEMENT
_ARRIVAL_PHASE, _TRANSMIT_PHASE, _NEVER_PS = ARRIVAL_PHASE, TRANSMIT_PHASE, NEVER_PS


class Transfer:
    """One end of a message."""

    def __init__(self, slot: Slot, sending: bool, message: int, packets: int, order: int) -> None:
        self.slot = slot
        self.sending = sending
        self.message = message
        self.order = order
        self.packets = packets
        self.handled = 0
        """Packets written, or landed."""
        self.promised = 0
        """Awaited packets that are already in the event queue."""
        self.addressed_ps = -1
        self.next_write_ps = 0
        self.delivered_ps = 0
        """When the last packet so far reaches the peer, or has landed here."""
        self.content: bytes | None = None


class Nic(NetworkPort):
    def __init__(
        self, chip: Chip, system: System, outlook: Outlook, nics: "dict[int, Nic]"
    ) -> None:
        self.chip = chip
        self.system = system
        self.outlook = outlook
        self.nics = nics
        """The NICs of this partition. Packets for other chips wait in `outbox`."""
        self.outbox: list[Packet] = []
        self.events = chip.events
        self.handler = chip.events.register(self)
        self.chips = len(outlook.owners)
        self.channels = system.nic.channels
        self.startup_ps = system.nic.startup_ps
        self.latency_ps = system.nic.latency_ps
        self.payload_bytes = system.fabric.payload_bytes
        self.loopback_width = system.nic.count
        self.bundles: dict[int, Bundle] = {}
        self.messages_before: dict[int, int] = {}
        self.transfers: dict[int, Transfer] = {}
        self.addresses: dict[int, Packet] = {}
        self.arriving: dict[int, Packet] = {}
        self.posted = 0
        self.emitted = 0
        self.arrivals = 0
        self.sent_bytes = 0
        chip.port = self

    def post(self, slot: Slot, channel: int, sending: bool) -> None:
        stream = self._key(slot.peer, channel, sending)
        before = self.messages_before.get(stream, 0)
        self.messages_before[stream] = before + 1
        self.posted += 1
        transfer = Transfer(
            slot,
            sending,
            before * self.channels + channel,
            max(1, (slot.work + self.payload_bytes - 1) // self.payload_bytes),
            event_order(_TRANSMIT_PHASE, self.chip.chip, self.posted),
        )
        key = self._key(slot.peer, transfer.message, sending)
        self.transfers[key] = transfer
        transfer.next_write_ps = self.events.now_ps + self.startup_ps
        if not sending:
            transfer.addressed_ps = self._control(_ADDRESS, transfer, transfer.next_write_ps)
        elif key in self.addresses:
            self._addressed(transfer, self.addresses.pop(key))
        self._await(transfer)

    def deliver(self, packet: Packet) -> None:
        """Take a packet ahead of its arrival."""
        key = self._key(packet.source, packet.message, packet.kind != _DATA)
        if packet.kind == _ADDRESS:
            # An address that nobody awaits is kept with its time, so it may come late.
            if key in self.transfers:
                self._addressed(self.transfers[key], packet)
            else:
                self.addresses[key] = packet
            return
        transfer = self.transfers[key]
        transfer.promised += 1
        self.arrivals += 1
        self.arriving[self.arrivals] = packet
        order = event_order(_ARRIVAL_PHASE, packet.source, packet.serial)
        self._schedule(packet.arrival_ps, order, self.arrivals << 1)

    def await_all(self) -> None:
        """Hold the partition's clock before any packet that could still come from another."""
        for transfer in self.transfers.values():
            self._await(transfer)

    def open_sends(self) -> list[tuple[int, int, int, int]]:
        """Source, target, message and the earliest next write, of sends with packets to go."""
        return [
            (self.chip.chip, transfer.slot.peer, transfer.message, transfer.next_write_ps)
            for transfer in self.transfers.values()
            if transfer.sending and transfer.handled < transfer.packets
        ]

    def links(self) -> list[Resource]:
        return [link for _, bundle in sorted(self.bundles.items()) for link in bundle.links]

    def fire(self, argument: int) -> None:
        if argument & 1:
            self._write(self.transfers[argument >> 1])
        else:
            self._arrive(self.arriving.pop(argument >> 1))

    def _addressed(self, send: Transfer, address: Packet) -> None:
        if address.size_bytes != send.slot.work:
            raise self.chip.listing.source_of(send.slot.row).error(
                f"chip {self.chip.chip} sends {send.slot.work} B to chip {address.source} on "
                f"channel {send.message % self.channels}, but the receive there is for "
                f"{address.size_bytes} B.",
                "mismatch",
            )
        send.addressed_ps = address.arrival_ps
        self._write_at(send, max(send.next_write_ps, address.arrival_ps))

    def _write_at(self, send: Transfer, time_ps: int) -> None:
        send.next_write_ps = time_ps
        self._schedule(time_ps, send.order, self._key(send.slot.peer, send.message, True) << 1 | 1)

    def _write(self, send: Transfer) -> None:
        """Read one packet for each link from memory, and queue them."""
        slot = send.slot
        route = slot.route
        assert route is not None
        if send.handled == 0 and slot.values is not None:
            send.content = slot.values.outgoing()
        bundle = self._bundle(slot)
        count = min(send.packets - send.handled, len(bundle.links) or self.loopback_width)
        offset = send.handled * self.payload_bytes
        read_ps = route.book(
            self.events.now_ps, min(slot.work - offset, count * self.payload_bytes), 0
        )
        ready_ps = read_ps + route.latency_ps
        leaves_ps = ready_ps
        for _ in range(count):
            size = min(slot.work - offset, self.payload_bytes)
            arrival_ps = ready_ps + self.latency_ps
            if len(bundle.links):
                leaves_ps = max(ready_ps, bundle.freest().free_ps)
                arrival_ps = bundle.carry_data(ready_ps, size)
                self.sent_bytes += size
            payload = None if send.content is None else send.content[offset : offset + size]
            self._emit(_DATA, send, arrival_ps, offset, size, payload)
            send.delivered_ps = max(send.delivered_ps, arrival_ps)
            offset += size
        send.handled += count
        if send.handled < send.packets:
            # The next read is timed to be ready as these leave, so that the links never idle.
            self._write_at(send, max(read_ps, leaves_ps - route.latency_ps))
        else:
            self._await(send)

    def _arrive(self, packet: Packet) -> None:
        now_ps = self.events.now_ps
        key = self._key(packet.source, packet.message, packet.kind != _DATA)
        transfer = self.transfers[key]
        slot = transfer.slot
        if packet.kind == _ACKNOWLEDGEMENT:
            self._record(transfer)
            self.chip.complete(slot, now_ps)
            del self.transfers[key]
            return
        route = slot.route
        assert route is not None
        landed_ps = route.book(now_ps, packet.size_bytes, 0) + route.latency_ps
        transfer.delivered_ps = max(transfer.delivered_ps, landed_ps)
        if packet.payload is not None:
            end = packet.offset_bytes + packet.size_bytes
            slot.values.message[packet.offset_bytes : end] = packet.payload
        transfer.handled += 1
        if transfer.handled == transfer.packets:
            self._control(_ACKNOWLEDGEMENT, transfer, transfer.delivered_ps)
            self.chip.complete(slot, transfer.delivered_ps)
            del self.transfers[key]

    def _await(self, transfer: Transfer) -> None:
        peer = transfer.slot.peer
        if not self.outlook.is_remote(peer):
            return
        earliest_ps = _NEVER_PS
        if not transfer.sending:
            if transfer.promised < transfer.packets:
                earliest_ps = self.outlook.data_ps(
                    peer, self.chip.chip, transfer.message, transfer.addressed_ps
                )
        elif transfer.addressed_ps < 0:
            earliest_ps = max(transfer.next_write_ps, self.outlook.address_ps(peer))
        elif transfer.handled == transfer.packets and not transfer.promised:
            earliest_ps = self.outlook.acknowledgement_ps(peer, transfer.delivered_ps)
        if earliest_ps < _NEVER_PS:
            transfer.slot.due_ps = earliest_ps
            self.events.stop_before(earliest_ps)

    def _control(self, kind: int, receive: Transfer, ready_ps: int) -> int:
        bundle = self._bundle(receive.slot)
        arrival_ps = ready_ps + self.latency_ps
        if len(bundle.links):
            arrival_ps = bundle.carry_control(self.events.now_ps, ready_ps)
        self._emit(kind, receive, arrival_ps, 0, receive.slot.work, None)
        return arrival_ps

    def _emit(
        self,
        kind: int,
        transfer: Transfer,
        arrival_ps: int,
        offset: int,
        size: int,
        payload: bytes | None,
    ) -> None:
        self.emitted += 1
        peer = transfer.slot.peer
        packet = Packet(
            kind,
            self.chip.chip,
            peer,
            self.emitted,
            arrival_ps,
            transfer.message,
            offset,
            size,
            payload,
        )
        if self.outlook.is_remote(peer):
            self.outbox.append(packet)
        else:
            self.nics[peer].deliver(packet)

    def _record(self, send: Transfer) -> None:
        slot, recorder = send.slot, self.chip.recorder
        recorder.digest.add(
            self.chip.chip,
            slot.identity,
            slot.peer,
            slot.work,
            send.addressed_ps,
            send.delivered_ps,
        )
        if recorder.keeps_messages:
            words = recorder.messages
            words.put(self.chip.chip)
            words.put(slot.peer)
            words.put(send.message % self.channels)
            words.put(send.message // self.channels)
            words.put(slot.identity)
            words.put(slot.operation)
            words.put(slot.work)
            words.put(send.packets)
            words.put(slot.start_ps)
            words.put(send.addressed_ps)
            words.put(send.delivered_ps)
            words.put(self.events.now_ps)

    def _bundle(self, slot: Slot) -> Bundle:
        """The links to a slot's peer. A chip has none to itself: such packets loop back."""
        if slot.peer not in self.bundles:
            self.bundles[slot.peer] = Bundle(self.system, self.chip.chip, slot.peer)
        bundle = self.bundles[slot.peer]
        if len(bundle.links) == 0 and slot.peer != self.chip.chip:
            raise self.chip.listing.source_of(slot.row).error(
                f"no direct link joins chip {self.chip.chip} and chip {slot.peer}."
            )
        return bundle

    def _schedule(self, time_ps: int, order: int, argument: int) -> None:
        if time_ps <= self.events.now_ps:
            raise AssertionError(
                f"a packet for {time_ps} ps landed in chip {self.chip.chip}'s past"
            )
        self.events.schedule(time_ps, order, self.handler, argument)

    def _key(self, peer: int, message: int, sending: bool) -> int:
        return (message * self.chips + peer) * 2 + sending
