"""The two ends of a message, and the order in which a channel's messages meet."""

from typing import Any

import cython

from maiaray.emulator.chip.engines import Chip

if not cython.compiled:
    from maiaray.emulator.chip.state_structs import QueueEntry
    from maiaray.emulator.sim.pointers import Address, prefetch


class NicTransfer:
    """One end of a message. Objects are reused, and `handle` names one in packets and events."""

    def __init__(self, handle: int) -> None:
        self.handle = handle
        self.begin(-1, 0, False, 0)

    def begin(self, rank: int, peer: int, sending: bool, message: int) -> None:
        self.rank = rank
        """Negative while it is spare."""
        self.peer = peer
        self.sending = sending
        self.message = message
        self.far_handle = -1
        self.size_bytes = 0
        self.packets = 0
        """0 for a send of which only the address has come."""
        self.order = 0
        self.written = 0
        """Packets sent for the first time."""
        self.arrived = 0
        """Packets landed here, or acknowledged."""
        self.promised = 0
        """Awaited packets that are already in the event queue."""
        self.retransmits = 0
        self.attempts = 0
        """How often the address has been sent."""
        self.addressed_ps = -1
        self.ready_ps = 0
        """No more of it is sent before this."""
        self.delivered_ps = 0
        """When the last packet so far has landed; at the sender, as far as that is known."""
        self.acknowledged_ps = 0
        self.round_trip_ps = 0
        self.content: bytes | None = None
        self.bitmap: bytearray | None = None
        """Each packet's state, if packets can be lost."""
        self.connection: Any = None
        self.later: NicTransfer | None = None
        self.route: Address = cython.NULL
        self.flow: Address = cython.NULL
        self.congestion: Address = cython.NULL
        """These three are only for prefetching."""

    def post(self, owner: Chip, entry: QueueEntry, packets: int) -> None:
        self.owner = owner
        """The chip itself, or a replay context on it."""
        self.entry = entry
        self.packets = packets
        self.route = entry.route

    def warm(self) -> None:
        """Prefetch what its next packet will need."""
        prefetch(self.entry, 128)
        prefetch(self.route, 96)
        if self.flow:
            prefetch(cython.cast(Address, self.connection), 128)
            prefetch(self.flow, 128)
            prefetch(self.congestion, 64)


class MessageStream:
    """A chip's messages to and from one peer on one channel."""

    def __init__(self, key: int) -> None:
        self.key = key
        self.sends = 0
        self.receives = 0
        self.connection: Any = None
        """The connection of its last send."""
        self.highest = -1
        """The highest message number that it has held."""
        self.oldest: NicTransfer | None = None
        self.newest: NicTransfer | None = None
        """Sends that lack an address, and addresses that lack a send."""

    def hold(self, transfer: NicTransfer) -> None:
        transfer.later = None
        self.highest = max(self.highest, transfer.message)
        if self.newest is None:
            self.oldest = transfer
        else:
            self.newest.later = transfer
        self.newest = transfer

    def warm(self) -> None:
        """Prefetch both ends of the list."""
        prefetch(cython.cast(Address, self.oldest), 256)
        prefetch(cython.cast(Address, self.newest), 64)

    def find(self, message: int) -> NicTransfer | None:
        transfer = self.oldest if message <= self.highest else None
        while transfer is not None and transfer.message != message:
            transfer = transfer.later
        return transfer

    def remove(self, transfer: NicTransfer) -> None:
        before, current = None, self.oldest
        while current is not None and current is not transfer:
            before, current = current, current.later
        if before is None:
            self.oldest = transfer.later
        else:
            before.later = transfer.later
        if transfer.later is None:
            self.newest = before
        transfer.later = None
