"""Packets, the only thing that passes from chip to chip."""

import cython

if not cython.compiled:
    from maiaray.emulator.sim.pointers import Address

DATA, ACKNOWLEDGEMENT, ADDRESS, INCREMENT, RECEIPT, PAUSE, RESUME = range(7)
"""As in trace/words.py. A receipt answers an address or an increment."""
EVEN, ANY_LINK, FIRST_LINK = range(3)
"""A train's entropy: it loads all links alike, begins on any, or begins on its NIC's link n, for
`FIRST_LINK + n`."""


class Packet:
    """One packet, or a train of `count` that follow each other. Objects are reused."""

    later: Address
    """The next packet in its switch's queue, or the next spare one."""
    inlet: Address
    """The port by which it enters the next node. Raw pointers need no reference counts."""

    def __init__(self) -> None:
        self.queued_ps = 0
        self.cable = 0
        """Its inlet's key, by which another partition finds it."""
        self.order = 0
        self.arrival_ps = 0
        self.tail_ps = 0
        """When the last of the train arrives."""
        self.address(DATA, 0, 0, 0)

    def address(self, kind: int, source: int, target: int, message: int) -> None:
        """Begin anew. `source` and `target` are ranks."""
        self.kind = kind
        self.source = source
        self.target = target
        self.message = message
        """The channel, plus the number of channels times the messages before this one on it."""
        self.sender = self.receiver = 0
        """The handles of the message's two ends, each in its own partition."""
        self.first = 0
        """Its place among the message's packets; in an increment, the semaphore."""
        self.count = 1
        self.size_bytes = 0
        """Of the payload, or of what is acknowledged or addressed; in an increment, the amount."""
        self.priority = 0
        self.switched = False
        """The data went through switches, not over a direct link."""
        self.entropy = 0
        self.echo = 0
        """In an acknowledgement, the data's entropy."""
        self.marked = False
        self.sent_ps = 0
        """An acknowledgement repeats the data's."""
        self.landed_ps = 0
        """In an acknowledgement, when the data was in memory."""
        self.received = 0
        """In an acknowledgement, bit n says that packet `first - n` is there; -1, that all are."""
        self.payload: bytes | None = None
