"""What a replayed workload runs on a chip, beside the chip's own program.

A replay context has control processors, queues and semaphores of its own. It shares the chip's
memories, DMA bandwidth, networks and NICs.
"""

from collections.abc import Callable, Mapping, Sequence

import cython

from maiaray.emulator.chip.datapath import Datapath
from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.chip.executable import Executable
from maiaray.emulator.chip.places import NETWORK_PLACE, hbm_place
from maiaray.emulator.chip.value_probes import Probes
from maiaray.emulator.fabric.transport import Nic, NicPort
from maiaray.emulator.trace.records import Recorder

if not cython.compiled:
    from maiaray.emulator.chip.microcode_structs import RECEIVE, SEND, CodeRow, RowFields
    from maiaray.emulator.chip.state_structs import (
        BURST,
        FINISH,
        WAKE,
        Processor,
        QueueEntry,
        QueueState,
    )
    from maiaray.emulator.sim.pointers import Address

MOST_CONTEXTS = 2048
"""On one chip. They divide the upper half of its event counter's range between them."""

_FIRST_ORDER, _ORDERS_EACH = 1 << 43, 1 << 32


class ReplayContext(Chip):
    """Runs one program after another, and tells `ended` the node that each stood for."""

    def __init__(
        self, nic: Nic, recorder: Recorder, number: int, ended: Callable[[int], None]
    ) -> None:
        rank, system = nic.rank, nic.network.plan.kinds[nic.rank]
        datapath = Datapath(system, False, (0, rank), Probes(rank, system.chip, False))
        Chip.__init__(
            self, rank, nic.events, nic.chip.route_table, recorder, datapath, nic.chip.slowdown
        )
        self.order += _FIRST_ORDER + number * _ORDERS_EACH
        self.port = self.nic_port = NicPort(nic, self)
        self.ended = ended
        self.node = 0

    def run(
        self,
        node: int,
        executable: Executable,
        arguments: Mapping[str, int],
        members: Sequence[int],
        channel: int,
    ) -> None:
        """`members` maps the program's ranks to the run's. Each rank must have some work."""
        self.node = node
        self.members = members
        self.nic_port.first_channel = channel
        self.datapath.admit(executable.program)
        self.begin(executable, members.index(self.chip), arguments, self.events.now_ps)

    def fire(self, argument: int) -> None:
        Chip.fire(self, argument)
        if not self.outstanding:
            self.end()
            self.ended(self.node)

    def prepare(self, entry: QueueEntry, processor: Processor) -> None:
        Chip.prepare(self, entry, processor)
        if SEND <= entry.row.action <= RECEIVE:
            entry.peer = self.members[entry.peer]
            entry.operation = self.node

    def retire(self, queue: QueueState, entry: QueueEntry) -> None:
        # The whole program counts as one operation.
        entry.operation = 0
        Chip.retire(self, queue, entry)


class MessageContext(ReplayContext):
    """Posts single messages between HBMs, signals and timers. It runs no program."""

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
        self.rows: CodeRow = cython.cast(
            CodeRow, self.events.arena.take(8 * cython.sizeof(RowFields))
        )
        """One for each priority."""

    def post(
        self, node: int, sending: bool, peer: int, channel: int, size_bytes: int, priority: int
    ) -> None:
        if not 0 <= priority < 8:
            raise IndexError(f"there is no priority {priority}")
        self.rows[priority].priority = priority
        entry = self.take(self.rows + priority)
        entry.identity = entry.operation = node
        entry.peer = peer
        entry.work = size_bytes
        entry.start_ps = self.events.now_ps
        source, target = self.hbm_place, NETWORK_PLACE
        if not sending:
            source, target = target, source
        entry.route = self.route_table.route(0, -1, source, target)
        self.nic_port.post(entry, channel, sending)

    def tell(self, peer: int, number: int) -> None:
        """The peer's NIC gives `number` to its listener."""
        self.nic_port.signal(peer, -1 - number, 1)

    def end_at(self, time_ps: int, node: int) -> None:
        self.at(time_ps, cython.cast(Address, node << 3), BURST)

    def wake_at(self, time_ps: int, node: int) -> None:
        self.at(time_ps, cython.cast(Address, node << 3), WAKE)

    def fire(self, argument: int) -> None:
        kind, node = argument & 7, argument >> 3
        if kind == FINISH:
            entry = cython.cast(QueueEntry, argument - kind)
            node = entry.identity
            self.recycle(entry)
        (self.woken if kind == WAKE else self.ended)(node)
