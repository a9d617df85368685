"""Packets for another partition, as plain records."""

from collections.abc import Iterator

import cython

from maiaray.emulator.fabric.packets import Packet
from maiaray.emulator.sim.events import NEVER_PS

if not cython.compiled:
    from maiaray.emulator.fabric.packet_struct import PacketRecord, add_record

_SWITCHED, _MARKED, _HAS_PAYLOAD = 1, 2, 4
_NEVER_PS = NEVER_PS


class Outbox:
    def __init__(self) -> None:
        self.records = bytearray()
        self.payloads: list[bytes] = []
        self.first_arrival_ps = _NEVER_PS

    def add(self, packet: Packet) -> None:
        self.first_arrival_ps = min(self.first_arrival_ps, packet.arrival_ps)
        record = add_record(self.records)
        record.cable, record.order = packet.cable, packet.order
        record.arrival_ps, record.tail_ps = packet.arrival_ps, packet.tail_ps
        record.message, record.first = packet.message, packet.first
        record.size_bytes, record.received = packet.size_bytes, packet.received
        record.sent_ps, record.landed_ps = packet.sent_ps, packet.landed_ps
        record.source, record.target = packet.source, packet.target
        record.sender, record.receiver = packet.sender, packet.receiver
        record.count, record.entropy, record.echo = packet.count, packet.entropy, packet.echo
        record.kind, record.priority, record.unused = packet.kind, packet.priority, 0
        record.flags = (_SWITCHED if packet.switched else 0) | (_MARKED if packet.marked else 0)
        if packet.payload is not None:
            record.flags |= _HAS_PAYLOAD
            self.payloads.append(packet.payload)


def load(packet: Packet, record: PacketRecord, payloads: Iterator[bytes]) -> None:
    packet.cable, packet.order = record.cable, record.order
    packet.arrival_ps, packet.tail_ps = record.arrival_ps, record.tail_ps
    packet.message, packet.first = record.message, record.first
    packet.size_bytes, packet.received = record.size_bytes, record.received
    packet.sent_ps, packet.landed_ps = record.sent_ps, record.landed_ps
    packet.source, packet.target = record.source, record.target
    packet.sender, packet.receiver = record.sender, record.receiver
    packet.count, packet.entropy, packet.echo = record.count, record.entropy, record.echo
    packet.kind, packet.priority = record.kind, record.priority
    packet.switched, packet.marked = record.flags & _SWITCHED != 0, record.flags & _MARKED != 0
    if record.flags & _HAS_PAYLOAD:
        packet.payload = next(payloads, None)
        if packet.payload is None or len(packet.payload) != packet.size_bytes:
            raise ValueError("a packet's payload is not as long as it says")
