"""What a replayed workload runs on a chip, beside the chip's own program.

A guest has control processors, queues and semaphores of its own. It shares the chip's memories,
DMA bandwidth, networks and NICs.
"""

from collections.abc import Callable, Mapping, Sequence

import cython

from maiaray.emulator.chip.datapath import Datapath
from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.chip.listing import Listing
from maiaray.emulator.chip.places import NETWORK_PLACE, hbm_place
from maiaray.emulator.chip.probes import Probes
from maiaray.emulator.fabric.transport import Nic, NicPort
from maiaray.emulator.trace.records import Recorder

if not cython.compiled:
    from maiaray.emulator.chip.rows import RECEIVE, SEND, Row, RowFields
    from maiaray.emulator.chip.state import BURST, FINISH, WAKE, EngineQueue, Processor, QueueEntry
    from maiaray.emulator.sim.pointers import Address

MOST_GUESTS = 2048
"""On one chip. They share out the upper half of its events' counters."""

_FIRST_ORDER, _ORDERS_EACH = 1 << 43, 1 << 32


class ReplayContext(Chip):
    """Runs one program after another, and tells `ended` the node that each stood for."""

    def __init__(
        self, nic: Nic, recorder: Recorder, number: int, ended: Callable[[int], None]
    ) -> None:
        rank, system = nic.rank, nic.network.plan.kinds[nic.rank]
        datapath = Datapath(system, False, (0, rank), Probes(rank, system.chip, False))
        Chip.__init__(self, rank, nic.events, nic.chip.roads, recorder, datapath, nic.chip.pace)
        self.order += _FIRST_ORDER + number * _ORDERS_EACH
        self.port = self.doorway = NicPort(nic, self)
        self.ended = ended
        self.node = 0

    def run(
        self,
        node: int,
        listing: Listing,
        arguments: Mapping[str, int],
        members: Sequence[int],
        channel: int,
    ) -> None:
        """`members` are the run's ranks for those of the program, which has some work for each."""
        self.node = node
        self.members = members
        self.doorway.first_channel = channel
        self.datapath.admit(listing.program)
        self.begin(listing, members.index(self.chip), arguments, self.events.now_ps)

    def fire(self, argument: int) -> None:
        Chip.fire(self, argument)
        if not self.outstanding:
            self.end()
            self.ended(self.node)

    def prepare(self, slot: QueueEntry, processor: Processor) -> None:
        Chip.prepare(self, slot, processor)
        if SEND <= slot.row.action <= RECEIVE:
            slot.peer = self.members[slot.peer]
            slot.operation = self.node

    def retire(self, queue: EngineQueue, slot: QueueEntry) -> None:
        # The whole program counts as one operation.
        slot.operation = 0
        Chip.retire(self, queue, slot)


class Courier(ReplayContext):
    """Single messages between HBMs, signals and timers. It runs no program."""

    def __init__(
        self,
        nic: Nic,
        recorder: Recorder,
        number: int,
        ended: Callable[[int], None],
        woken: Callable[[int], None],
    ) -> None:
        ReplayContext.__init__(self, nic, recorder, number, ended)
        self.woken = woken
        self.hbm_place = hbm_place(nic.network.plan.kinds[nic.rank])
        self.rows: Row = cython.cast(Row, self.events.arena.take(8 * cython.sizeof(RowFields)))
        """One for each priority."""

    def post(
        self, node: int, sending: bool, peer: int, channel: int, size_bytes: int, priority: int
    ) -> None:
        if not 0 <= priority < 8:
            raise IndexError(f"there is no priority {priority}")
        self.rows[priority].priority = priority
        slot = self.take(self.rows + priority)
        slot.identity = slot.operation = node
        slot.peer = peer
        slot.work = size_bytes
        slot.start_ps = self.events.now_ps
        source, target = self.hbm_place, NETWORK_PLACE
        if not sending:
            source, target = target, source
        slot.route = self.roads.route(0, -1, source, target)
        self.doorway.post(slot, channel, sending)

    def tell(self, peer: int, number: int) -> None:
        """The peer's NIC gives `number` to its listener."""
        self.doorway.signal(peer, -1 - number, 1)

    def end_at(self, time_ps: int, node: int) -> None:
        self.at(time_ps, cython.cast(Address, node << 3), BURST)

    def wake_at(self, time_ps: int, node: int) -> None:
        self.at(time_ps, cython.cast(Address, node << 3), WAKE)

    def fire(self, argument: int) -> None:
        kind, node = argument & 7, argument >> 3
        if kind == FINISH:
            slot = cython.cast(QueueEntry, argument - kind)
            node = slot.identity
            self.recycle(slot)
        (self.woken if kind == WAKE else self.ended)(node)
