"""A sender's state: its connections to peers, and the groups of ports that those share."""

from collections import deque

import cython

from maiaray.emulator.fabric.congestion import Congestion
from maiaray.emulator.fabric.network import Port
from maiaray.emulator.fabric.transfers import NicTransfer
from maiaray.emulator.sim.events import NEVER_PS

if not cython.compiled:
    from maiaray.emulator.sim.pointers import Address

_NEVER_PS = NEVER_PS
_LEVELS = 16


class Connection:
    """The sends of one priority and path to one peer, oldest first, and their two flows."""

    def __init__(self, peer: int, priority: int, path: int, replay_channel: int) -> None:
        self.peer = peer
        self.priority = priority
        self.path = path
        self.replay_channel = replay_channel
        """A replayed message's channel, which has connections of its own. Otherwise 0."""
        self.spill_bytes = -1
        """A message with more than this left takes both ways. Negative if none does."""
        self.oldest: NicTransfer | None = None
        self.newest: NicTransfer | None = None
        self.direct: Flow | None = None
        self.switched: Flow | None = None
        self.first: Flow | None = None
        self.second: Flow | None = None
        """The same two, the preferred one first."""
        self.silences = 0
        """Timeouts in a row with nothing heard."""
        self.silent_ps = 0
        self.heard_ps = -1

    def append(self, send: NicTransfer) -> None:
        if self.newest is None:
            self.oldest = send
        else:
            self.newest.later = send
        self.newest = send

    def remove_oldest(self, send: NicTransfer) -> None:
        self.oldest = send.later
        send.later = None
        if self.oldest is None:
            self.newest = None


class Flow:
    """A connection's packets over direct links, or through the switches."""

    def __init__(
        self, connection: Connection, group: "PortGroup", congestion: Congestion, lossy: bool
    ) -> None:
        self.connection = connection
        self.group = group
        self.congestion = congestion
        self.windowed = group.switched or lossy
        """A lossless direct link has no queue to fill, so it needs no window."""
        self.index = 0
        self.in_flight_bytes = 0
        self.round_trip_ps = 0
        self.heard_ps = -1
        self.sampled_ps = -1
        self.entropy = 0
        """The entropy of its last packet."""
        self.listed = False
        self.later: Flow | None = None
        self.timed = False
        self.unanswered: deque[tuple[NicTransfer, int, int, int]] | None = (
            deque() if lossy else None
        )
        """Each packet in flight, with the time at which it left and its entropy."""
        self.retries: deque[tuple[NicTransfer, int]] | None = deque() if lossy else None

    def has_room(self) -> bool:
        return not self.windowed or self.in_flight_bytes < self.congestion.window_bytes


class PortGroup:
    """Ports that serve the same flows in turn: a chip's links to one peer, or to the switches."""

    _ends: list["Address"]
    """The first and the last flow of each level. Their NIC keeps them alive."""

    def __init__(self, ports: list[Port], index: int, switched: bool, planes: int) -> None:
        self.ports = ports
        self.index = index
        self.switched = switched
        self.ports_per_plane = len(ports) // planes
        self.turn = 0
        self.control_turn = 0
        self.links_used = 0
        """The packets that a wide port's links have had since they were idle, up to two each."""
        self.idle_ps = 0
        """When all those links are free."""
        self.wake_ps = _NEVER_PS
        self.waiting = 0
        """A bit for each level that has flows. A priority has two, the lower for spilling."""

    def first(self, level: int) -> Flow | None:
        if not self.waiting >> level & 1:
            return None
        flow: Flow = cython.cast(Flow, self._ends[2 * level])
        return flow

    def append(self, flow: Flow, level: int) -> None:
        if not 0 <= level < _LEVELS:
            raise IndexError(f"there is no priority {level // 2}")
        flow.listed = True
        flow.later = None
        if self.waiting >> level & 1:
            cython.cast(Flow, self._ends[2 * level + 1]).later = flow
        else:
            self._ends[2 * level] = cython.cast(Address, flow)
            self.waiting |= 1 << level
        self._ends[2 * level + 1] = cython.cast(Address, flow)

    def remove(self, flow: Flow, before: Flow | None, level: int) -> None:
        flow.listed = False
        if before is None:
            self._ends[2 * level] = cython.cast(Address, flow.later)
        else:
            before.later = flow.later
        if flow.later is None:
            self._ends[2 * level + 1] = cython.cast(Address, before)
            if before is None:
                self.waiting &= ~(1 << level)
