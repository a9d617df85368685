"""One chip's insides stand for those of several, while each keeps its own NIC.

A chip and its NIC meet in four ways: the chip posts a message, and the NIC books memory, contends
for it, and completes a message. The leader's meetings are logged. If a follower's NIC asks for just
the same, in the same order and at the same times, its chip would have done all that the leader did.
"""

from collections import deque
from collections.abc import Sequence

import cython

from maiaray.emulator.chip.engines import Chip, NetworkPort
from maiaray.emulator.chip.executable import Executable
from maiaray.emulator.fabric.transport import Nic, NicPort
from maiaray.emulator.fast_forward.likeness import Peers

if not cython.compiled:
    from maiaray.emulator.chip.state_structs import QueueEntry
    from maiaray.emulator.sim.pointers import Address

_POST, _CARRY, _CONTEND, _COMPLETE = range(4)
_WEIGHTS = 1 << 64

Meeting = tuple[int, int, int, int]
"""Its time and kind, an instruction's id, and a size, a change or a time."""


class StandIn(Chip):
    """What a NIC takes for its chip."""

    def __init__(self, nic: Nic) -> None:
        chip = nic.chip
        Chip.__init__(self, nic.rank, nic.events, chip.route_table, chip.recorder, chip.datapath)
        self.nic = nic
        self.port = NicPort(nic, self)


class Leader(StandIn):
    """Passes all on to its own chip."""

    def __init__(self, nic: Nic, followers: Sequence["Follower"]) -> None:
        StandIn.__init__(self, nic)
        self.followers = list(followers)
        chip = self.nic.chip
        self._own_port, chip.port = chip.port, _SharedPort(self)
        for follower in self.followers:
            chip.weight = sum([chip.weight, follower.weight]) % _WEIGHTS

    def post(self, entry: QueueEntry, channel: int, sending: bool) -> None:
        for follower in self.followers:
            follower.expect_post(entry, self.events.now_ps, 2 * channel + sending)
        self.executable = self.nic.chip.executable
        self.port.post(entry, channel, sending)

    def carry(self, entry: QueueEntry, size_bytes: int) -> int:
        return self._log(_CARRY, entry, size_bytes, self.nic.chip.carry(entry, size_bytes))

    def contend(self, entry: QueueEntry, change: int) -> None:
        self._log(_CONTEND, entry, change, 0)
        self.nic.chip.contend(entry, change)

    def complete(self, entry: QueueEntry, at_ps: int) -> None:
        self._log(_COMPLETE, entry, at_ps, 0)
        self.nic.chip.complete(entry, at_ps)

    def hand_back(self) -> None:
        """After the launch, each follower's chip gets the totals that it would have had."""
        chip = self.nic.chip
        chip.port, chip.weight = self._own_port, self.weight
        for follower in self.followers:
            other = follower.nic.chip
            other.retired, other.end_ps = chip.retired, chip.end_ps
            other.counters.copy(chip.counters)
            other.route_table.stacks_apart = chip.route_table.stacks_apart
            for spec in chip.route_table._resources:
                resource = other.route_table.resource(spec)
                resource.carried_bytes = chip.route_table.resource(spec).carried_bytes

    def _log(self, kind: int, entry: QueueEntry, amount: int, answer: int) -> int:
        logged = (self.events.now_ps, kind, entry.identity, amount), answer
        for follower in self.followers:
            follower.expected.append(logged)
        return answer


class _SharedPort(NetworkPort):
    def __init__(self, leader: Leader) -> None:
        self.leader = leader

    def post(self, entry: QueueEntry, channel: int, sending: bool) -> None:
        self.leader.post(entry, channel, sending)


class Follower(StandIn):
    """Answers from the log. It must run after its leader in every window."""

    def __init__(self, nic: Nic, executable: Executable, peers: Peers) -> None:
        StandIn.__init__(self, nic)
        self.executable, self._peers = executable, peers
        self.expected: deque[tuple[Meeting, int]] = deque()
        """With the answers. That of a post is the address of this chip's copy of the entry."""
        self.surprise: Meeting | None = None
        """The first meeting that was not the leader's."""

    def expect_post(self, original: QueueEntry, time_ps: int, way: int) -> None:
        entry = self.take(original.row)
        entry[0] = original[0]
        entry.peer = self._peers[original.row.index, original.peer]
        meeting = time_ps, _POST, entry.identity, way
        if self.events.now_ps >= time_ps:
            self.surprise = self.surprise or meeting
        self.expected.append((meeting, cython.cast(cython.size_t, entry)))
        if len(self.expected) == 1:
            inboxes, handler = self.nic.network.inboxes, cython.cast(Address, self)
            assert inboxes is not None
            inboxes.post(self.nic.queue_index, time_ps, self.order, handler, 0)

    def fire(self, argument: int) -> None:
        """A post is due."""
        if self.surprise is None:
            (_, _, _, way), address = self.expected.popleft()
            self.port.post(cython.cast(QueueEntry, address), way >> 1, way & 1 == 1)
            self._await_post()

    def carry(self, entry: QueueEntry, size_bytes: int) -> int:
        return self._answer(_CARRY, entry, size_bytes)

    def contend(self, entry: QueueEntry, change: int) -> None:
        self._answer(_CONTEND, entry, change)

    def complete(self, entry: QueueEntry, at_ps: int) -> None:
        self._answer(_COMPLETE, entry, at_ps)
        self.recycle(entry)

    def _answer(self, kind: int, entry: QueueEntry, amount: int) -> int:
        meeting = self.events.now_ps, kind, entry.identity, amount
        if self.surprise is not None or not self.expected or self.expected[0][0] != meeting:
            self.surprise = self.surprise or meeting
            return self.events.now_ps
        answer = self.expected.popleft()[1]
        self._await_post()
        return answer

    def _await_post(self) -> None:
        """One that the last meeting set off comes right after it, as on the leader."""
        if self.expected and self.expected[0][0][1] == _POST:
            self.events.schedule(self.expected[0][0][0], self.order, self, 0)
