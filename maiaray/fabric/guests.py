"""What a replayed workload runs on a chip, beside the chip's own program.

A guest has control processors, queues and semaphores of its own. It shares the chip's memories,
DMA bandwidth, networks and NICs.
"""

from collections.abc import Callable, Mapping, Sequence

from maiaray.chip import rows, sequencer
from maiaray.chip.control import ControlProcessor, EngineQueue
from maiaray.chip.datapath import Datapath
from maiaray.chip.engines import Chip
from maiaray.chip.listing import Listing
from maiaray.chip.places import NETWORK_PLACE, hbm_place
from maiaray.chip.probes import Probes
from maiaray.chip.rows import Row, Slot
from maiaray.fabric.transport import Doorway, Nic
from maiaray.trace.records import Recorder

MOST_GUESTS = 2048
"""On one chip. They share out the upper half of its events' counters."""

_FIRST_ORDER, _ORDERS_EACH = 1 << 43, 1 << 32
_SEND, _RECEIVE, _WAKE = rows.SEND, rows.RECEIVE, sequencer.WAKE


class Guest(Chip):
    """Runs one program after another, and tells `ended` the node that each stood for."""

    def __init__(
        self, nic: Nic, recorder: Recorder, number: int, ended: Callable[[int], None]
    ) -> None:
        rank, system = nic.rank, nic.network.plan.kinds[nic.rank]
        datapath = Datapath(system, False, (0, rank), Probes(rank, system.chip, False))
        Chip.__init__(self, rank, system, nic.events, recorder, datapath, nic.chip.pace)
        self.interconnect = nic.chip.interconnect
        self.order += _FIRST_ORDER + number * _ORDERS_EACH
        self.port = self.doorway = Doorway(nic, self)
        self.ended = ended
        self.outstanding = 0
        self.node = 0

    def share_meters(self, host: Chip) -> None:
        self.meters = host.meters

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

    def clear(self) -> None:
        Chip.clear(self)
        self.outstanding = 0

    def take(self, row: Row) -> Slot:
        self.outstanding += 1
        return Chip.take(self, row)

    def recycle(self, slot: Slot) -> None:
        self.outstanding -= 1
        Chip.recycle(self, slot)

    def prepare(self, slot: Slot, processor: ControlProcessor) -> None:
        Chip.prepare(self, slot, processor)
        if _SEND <= slot.row.action <= _RECEIVE:
            slot.peer = self.members[slot.peer]
            slot.operation = self.node

    def retire(self, queue: EngineQueue, slot: Slot) -> None:
        # The whole program counts as one operation.
        slot.operation = 0
        Chip.retire(self, queue, slot)


class Courier(Guest):
    """Single messages between HBMs, signals and timers. It runs no program."""

    def __init__(
        self,
        nic: Nic,
        recorder: Recorder,
        number: int,
        ended: Callable[[int], None],
        woken: Callable[[int], None],
    ) -> None:
        Guest.__init__(self, nic, recorder, number, ended)
        self.woken = woken
        self.hbm_place = hbm_place(nic.network.plan.kinds[nic.rank])
        self.rows: dict[int, Row] = {}

    def post(
        self, node: int, sending: bool, peer: int, channel: int, size_bytes: int, priority: int
    ) -> None:
        if priority not in self.rows:
            self.rows[priority] = Row(0, _SEND)
            self.rows[priority].priority = priority
        slot = Slot(node, self.rows[priority])
        slot.identity = slot.operation = node
        slot.peer = peer
        slot.work = size_bytes
        slot.start_ps = self.events.now_ps
        ends = (self.hbm_place, NETWORK_PLACE) if sending else (NETWORK_PLACE, self.hbm_place)
        slot.route = self.interconnect.route(0, -1, *ends)
        self.doorway.post(slot, channel, sending)

    def tell(self, peer: int, number: int) -> None:
        """The peer's NIC gives `number` to its listener."""
        self.doorway.signal(peer, -1 - number, 1)

    def end_at(self, time_ps: int, node: int) -> None:
        self.at(time_ps, node, sequencer.FINISH)

    def wake_at(self, time_ps: int, node: int) -> None:
        self.at(time_ps, node, _WAKE)

    def fire(self, argument: int) -> None:
        (self.woken if argument & 7 == _WAKE else self.ended)(argument >> 3)


def is_at_work(chip: Chip) -> bool:
    """Whether it has instructions left, or signals on their way to its own semaphores."""
    for queue in chip.queues:
        if queue.length:
            return True
    for slot in chip.slots:  # noqa: SIM110
        if slot.signal_due_ps[0] >= 0 or slot.signal_due_ps[1] >= 0:
            return True
    return False
