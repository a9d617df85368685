"""A packet as it crosses between processes."""

from typing import TypeAlias

from maiaray.emulator.sim.pointers import Pointer

class PacketRecord(Pointer):
    """The fields are those of `Packet`."""

    cable: int
    order: int
    arrival_ps: int
    tail_ps: int
    message: int
    first: int
    size_bytes: int
    sent_ps: int
    landed_ps: int
    received: int
    source: int
    target: int
    sender: int
    receiver: int
    count: int
    entropy: int
    echo: int
    kind: int
    priority: int
    flags: int
    """1 if it is switched, 2 if it is marked, and 4 if it has the batch's next payload."""
    unused: int

RecordFields: TypeAlias = PacketRecord

def add_record(records: bytearray) -> PacketRecord:
    """Lengthen `records` by one, which is valid until the next."""

def first_record(records: bytes) -> PacketRecord: ...
