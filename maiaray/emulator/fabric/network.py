"""One partition's share of the fabric: its nodes, their ports, and the packets between them."""

from array import array
from collections.abc import Sequence
from heapq import heappop, heappush
from typing import Any

import cython

from maiaray.emulator.chip.interconnect import Interconnect, interconnect_of
from maiaray.emulator.fabric import packets
from maiaray.emulator.fabric.failover_routes import FailoverRoutes
from maiaray.emulator.fabric.outbox import Outbox
from maiaray.emulator.fabric.packets import Packet
from maiaray.emulator.fabric.plan import FabricPlan, cable_ends, cable_key
from maiaray.emulator.fabric.transfers import NicTransfer
from maiaray.emulator.sim.arena import Arena
from maiaray.emulator.sim.clock import duration_ps
from maiaray.emulator.sim.event_scheduler import EventScheduler
from maiaray.emulator.sim.events import (
    ARRIVAL_PHASE,
    NEVER_PS,
    TRANSMIT_PHASE,
    Handler,
    event_order,
)
from maiaray.emulator.sim.huge_pages import HugePages
from maiaray.emulator.sim.inboxes import Inboxes
from maiaray.emulator.sim.node_queues import NodeQueues
from maiaray.emulator.sim.random_hash import scramble
from maiaray.emulator.trace.records import Recorder

if not cython.compiled:
    from maiaray.emulator.fabric.outbox import load
    from maiaray.emulator.fabric.packet_struct import RecordFields, first_record
    from maiaray.emulator.sim.pointers import Address, prefetch
    from maiaray.emulator.sim.resource_structs import Resource, ResourceFields, book

ARRIVE, WAKE, READY, FINISH, DATA_TIMER, CONTROL_TIMER = range(6)
"""An event's argument is a number times 8 plus one of these, or an arriving packet's address."""

_ARRIVE, _FIRST_TIMER, _ADDRESS = ARRIVE, DATA_TIMER, packets.ADDRESS
_HOT_PORT_BYTES = 208
_DATA, _PAUSE, _RESUME, _NEVER_PS = packets.DATA, packets.PAUSE, packets.RESUME, NEVER_PS


class PacketNetwork:
    def __init__(
        self,
        plan: FabricPlan,
        owners: Sequence[int],
        own: int,
        recorder: Recorder,
        seed: int,
        per_node_queues: bool,
    ) -> None:
        """`owners` has each rank's partition. Without `per_node_queues`, nodes share a queue."""
        self.plan = plan
        self.routes = FailoverRoutes(plan) if any(fault.down for fault in plan.faults) else None
        self.owners = plan.owners(owners)
        self.own = own
        own_nodes, layout = plan.layout(node for node, owner in self.owners.items() if owner == own)
        self.queue_indices = {node: at * per_node_queues for at, node in enumerate(own_nodes)}
        """The index of each node's event queue in the scheduler."""
        self.inboxes: Inboxes | None = None
        self.scheduler = EventScheduler(Arena())
        if per_node_queues:
            queues = NodeQueues(Arena(), layout)
            self.scheduler, self.inboxes = queues, queues.inboxes
        self._interconnects: dict[int, Interconnect] = {}
        self.pages = HugePages()
        self.recorder = recorder
        self.seed = seed
        self.chips = array("q", plan.chips)
        self.lossy = plan.lossy
        self.link_latency_ps = plan.link_latency_ps
        self.crossing_ps, self.onward_ps = plan.crossing_ps(owners)
        """The least time in which a packet reaches another partition, and then one of its chips."""
        self.header_bytes = plan.system.fabric.header_bytes
        self.payload_bytes = plan.system.fabric.payload_bytes
        self.nodes: dict[int, FabricNode] = {}
        self.ports: dict[int, Port] = {}
        self.packets: list[Packet] = []
        """Every packet ever allocated, so that their addresses stay valid."""
        self.spare: Address = cython.NULL
        self.transfers: list[NicTransfer] = []
        self.spare_transfers: list[NicTransfer] = []
        self.pending = 0
        """How many events the nodes have pending, not counting timers."""
        self.timers_ps: list[int] = []
        self.awaits = False
        """Whether only awaited packets can arrive, in which case the NICs set the horizon."""
        self.outboxes: dict[int, Outbox] = {}
        """For the partitions that it has packets for."""

    def port(self, cable: int) -> "Port":
        """Ports are created on first use."""
        if cable not in self.ports:
            self.ports[cable] = Port(self, cable)
        return self.ports[cable]

    def interconnect(self, rank: int) -> Interconnect:
        system = self.plan.kinds[rank]
        if id(system) not in self._interconnects:
            self._interconnects[id(system)] = interconnect_of(system)
        return self._interconnects[id(system)]

    def take(self) -> Packet:
        packet: Packet
        if self.spare:
            packet = cython.cast(Packet, self.spare)
            self.spare = packet.later
            prefetch(self.spare, 160)
        else:
            packet = Packet()
            self.packets.append(packet)
            self.pages.note(packet)
        return packet

    def recycle(self, packet: Packet) -> None:
        packet.payload = None
        packet.later = self.spare
        self.spare = cython.cast(Address, packet)

    def new_transfer(self) -> NicTransfer:
        if self.spare_transfers:
            return self.spare_transfers.pop()
        transfer = NicTransfer(len(self.transfers))
        self.transfers.append(transfer)
        self.pages.note(transfer)
        return transfer

    def release(self, transfer: NicTransfer) -> None:
        transfer.rank = -1
        transfer.content = None
        if transfer.bitmap is not None:
            # Timers still look at the old one.
            transfer = NicTransfer(transfer.handle)
            self.transfers[transfer.handle] = transfer
        self.spare_transfers.append(transfer)

    def wire_bytes(self, packet: Packet) -> int:
        return packet.count * self.header_bytes + (packet.size_bytes if packet.kind == _DATA else 0)

    def export(self, partition: int, packet: Packet) -> None:
        outbox = self.outboxes.get(partition)
        if outbox is None:
            outbox = self.outboxes[partition] = Outbox()
        outbox.add(packet)
        if not self.awaits and packet.arrival_ps + self.crossing_ps < self.scheduler.horizon_ps:
            self.scheduler.stop_before(packet.arrival_ps + self.crossing_ps)
        self.recycle(packet)

    def collect(self) -> dict[int, Outbox]:
        collected, self.outboxes = self.outboxes, {}
        return collected

    def admit(self, records: bytes, payloads: list[bytes]) -> None:
        """Take the packets of another partition's outbox."""
        if len(records) % cython.sizeof(RecordFields):
            raise ValueError("a packet is cut short")
        unused = iter(payloads)
        for at in range(len(records) // cython.sizeof(RecordFields)):
            packet = self.take()
            load(packet, first_record(records) + at, unused)
            self._admit(packet)
        if list(unused):
            raise ValueError("a payload has no packet")

    def _admit(self, packet: Packet) -> None:
        ranks = len(self.chips)
        if not (packet.kind <= _RESUME and packet.priority < 8 and packet.count > 0):
            raise ValueError("a packet has no such kind, priority or count")
        if not 0 <= packet.arrival_ps < _NEVER_PS:
            raise ValueError("a packet has no such time")
        if packet.kind < _PAUSE and not (0 <= packet.source < ranks and 0 <= packet.target < ranks):
            raise ValueError("a packet names a chip that the run does not have")
        port = self.port(packet.cable)
        if self.inboxes is None:
            port.receive(packet)
        else:
            port.node.require_future(packet.arrival_ps)
            packet.inlet = cython.cast(Address, port)
            self.pending += 1
            node = cython.cast(Address, port.node)
            self.inboxes.post(
                port.node.queue_index, packet.arrival_ps, packet.order, node, _address_of(packet)
            )


class FabricNode(Handler):
    """A chip's NICs, or a switch."""

    def __init__(self, network: PacketNetwork, number: int) -> None:
        self.network = network
        self.queue_index = network.queue_indices[number]
        self.events = network.scheduler.queues[self.queue_index]
        self.number = number
        self.events.register(self)
        self.packet_order = event_order(ARRIVAL_PHASE, number, 0)
        self.order = event_order(TRANSMIT_PHASE, number, 0)
        network.nodes[number] = self
        self.network.pages.note(self)

    def at(self, time_ps: int, number: int, kind: int) -> None:
        """Only a node's own events may call this, or its count would depend on the partition."""
        self.order += 1
        self.schedule(time_ps, self.order, number, kind)

    def schedule(self, time_ps: int, order: int, number: int, kind: int) -> None:
        if kind >= _FIRST_TIMER:
            heappush(self.network.timers_ps, time_ps)
        else:
            self.network.pending += 1
        self.events.schedule(time_ps, order, self, (number << 3) | kind)

    def deliver(self, packet: Packet) -> None:
        """Take a packet ahead of its arrival, and not through an inbox."""
        self.require_future(packet.arrival_ps)
        self.schedule(packet.arrival_ps, packet.order, _address_of(packet) >> 3, _ARRIVE)

    def require_future(self, time_ps: int) -> None:
        if time_ps <= self.events.now_ps:
            raise AssertionError(f"a packet for {time_ps} ps landed in node {self.number}'s past")

    def fire(self, argument: int) -> None:
        kind = argument & 7
        if kind >= _FIRST_TIMER:
            heappop(self.network.timers_ps)
        else:
            self.network.pending -= 1
        if kind != _ARRIVE:
            self.handle(kind, argument >> 3)
        else:
            packet = cython.cast(Packet, cython.cast(Address, argument))
            port = cython.cast(Port, packet.inlet)
            # An address only has to be there by the time that its send starts.
            if packet.arrival_ps < self.events.now_ps and packet.kind != _ADDRESS:
                self.require_future(packet.arrival_ps)
            if self.network.inboxes is not None:
                port.received_bytes += self.network.wire_bytes(packet)
            if packet.kind < _PAUSE:
                self.arrive(packet)
            else:
                port.set_paused(packet.priority, packet.kind == _PAUSE)
                self.network.recycle(packet)
                self.resume(port)

    def handle(self, kind: int, number: int) -> None:
        """An event other than an arrival is due."""

    def arrive(self, packet: Packet) -> None:
        """A packet's head is here."""

    def resume(self, port: "Port") -> None:
        """A port's pauses have changed."""


class Port:
    """One end of a link, or of `width` parallel links that share what they carry evenly."""

    _line: "ResourceFields"

    def __init__(self, network: PacketNetwork, cable: int) -> None:
        source, target, link = cable_ends(cable)
        plan = network.plan
        self.network = network
        self.cable = cable
        self.node = network.nodes[source]
        self.far_cable = cable_key(target, source, link)
        self.far_owner = network.owners[target]
        self.far: Address = cython.NULL
        self.far_node: Address = cython.NULL
        self.far_inbox = -1
        """Negative until a first packet has gone to the far node through its inbox."""
        self.width, self.link_bytes_per_s, self.link_latency_ps = plan.line(source, target)
        self.line: Resource = cython.cast(Resource, cython.address(self._line))
        self.line.bytes_per_s = self.width * self.link_bytes_per_s
        self.packet_bytes = network.header_bytes + network.payload_bytes
        self.packet_ps = duration_ps(self.packet_bytes, self.link_bytes_per_s)
        self.header_ps = duration_ps(network.header_bytes, self.link_bytes_per_s)
        self.loops_back = source == target
        self.faults = [
            (fault.start_ps, fault.end_ps, fault.loss, fault.delay_ps)
            for fault in plan.faults
            if not self.loops_back and fault.affects(source, target, link)
        ]
        self.has_faults = bool(self.faults)
        self.stream = scramble(network.seed, cable)
        self.paused = 0
        """A bit for each priority."""
        self.paused_since_ps = 0
        self.paused_ps = 0
        self.pauses = 0
        self.packets = 0
        self.lost_packets = 0
        self.lost_bytes = 0
        self.received_bytes = 0
        self.queue: Any = None
        """Its egress queue, if it is a switch's port."""
        self.node.events.footprint.add(cython.cast(Address, self), _HOT_PORT_BYTES)

    @property
    def sent_bytes(self) -> int:
        return self.line.carried_bytes

    def has_room(self, now_ps: int) -> bool:
        """A port holds one packet behind the one that it is sending."""
        return self.line.free_ps <= now_ps + self.packet_ps

    def send_data(self, packet: Packet, ready_ps: int, lag_ps: int) -> int:
        """Send a train whose head is here at `ready_ps`, and its tail at `packet.tail_ps`.

        `lag_ps` is a pipeline's delay, which holds up the train but not the link. Returns the
        earliest time at which all of it is at the far end.
        """
        size_bytes = self.network.wire_bytes(packet)
        start_ps = max(self.line.free_ps, self.node.events.now_ps)
        book(self.line, start_ps, size_bytes)
        leaves_ps = max(start_ps, ready_ps) + lag_ps
        head_ps = self.packet_ps
        if size_bytes < self.packet_bytes:
            head_ps = duration_ps(size_bytes, self.link_bytes_per_s)
        tail_ps = leaves_ps + head_ps
        if packet.count > 1:
            last_bytes = size_bytes - (packet.count - 1) * self.packet_bytes
            tail_ps = max(
                leaves_ps + ((packet.count - 2) // self.width + 1) * self.packet_ps,
                max(leaves_ps + (packet.count - 1) // self.width * self.packet_ps, packet.tail_ps)
                + duration_ps(last_bytes, self.link_bytes_per_s),
            )
        self._transmit(packet, size_bytes, leaves_ps, leaves_ps + head_ps, tail_ps)
        return tail_ps + self.link_latency_ps

    def send_control(self, packet: Packet, ready_ps: int) -> None:
        """It goes ahead of queued data, which it delays by its own length.

        Its wait for a packet that is already on the wire is not modelled.
        """
        size_bytes = self.network.wire_bytes(packet)
        book(self.line, self.node.events.now_ps, size_bytes)
        self._transmit(
            packet, size_bytes, ready_ps, ready_ps + self.header_ps, ready_ps + self.header_ps
        )

    def set_paused(self, priority: int, paused: bool) -> None:
        now_ps = self.node.events.now_ps
        if self.paused:
            self.paused_ps += now_ps - self.paused_since_ps
        self.paused_since_ps = now_ps
        self.paused = (self.paused & ~(1 << priority)) | (paused << priority)
        self.pauses += paused

    def receive(self, packet: Packet) -> None:
        """Without inboxes a packet may need no event, so its bytes are counted here."""
        packet.inlet = cython.cast(Address, self)
        if self.network.inboxes is None:
            self.received_bytes += self.network.wire_bytes(packet)
            self.node.deliver(packet)
        else:
            FabricNode.deliver(self.node, packet)

    def _transmit(
        self, packet: Packet, size_bytes: int, leaves_ps: int, head_ps: int, tail_ps: int
    ) -> None:
        network = self.network
        self.packets += packet.count
        link_latency_ps = self.link_latency_ps
        # A real pause is repeated and runs out, so that losing one does no lasting harm.
        if self.has_faults and packet.kind < _PAUSE:
            delay_ps = self._delay_ps(leaves_ps)
            link_latency_ps = -1 if delay_ps < 0 else link_latency_ps + delay_ps
        packet.arrival_ps = head_ps + link_latency_ps
        packet.tail_ps = tail_ps + link_latency_ps
        if network.recorder.keeps_packets and not self.loops_back:
            self._record(packet, size_bytes, leaves_ps, link_latency_ps < 0)
        if link_latency_ps < 0:
            self.lost_packets += packet.count
            self.lost_bytes += size_bytes
            network.recycle(packet)
        else:
            self.node.packet_order += 1
            packet.order = self.node.packet_order
            packet.cable = self.far_cable
            self._hand_over(packet)

    def _hand_over(self, packet: Packet) -> None:
        network = self.network
        if self.far_inbox >= 0:
            assert network.inboxes is not None
            packet.inlet = self.far
            network.pending += 1
            network.inboxes.post(
                self.far_inbox, packet.arrival_ps, packet.order, self.far_node, _address_of(packet)
            )
        elif self.far_owner != network.own:
            network.export(self.far_owner, packet)
        elif self.far:
            cython.cast(Port, self.far).receive(packet)
        else:
            far = network.port(self.far_cable)
            self.far, self.far_node = cython.cast(Address, far), cython.cast(Address, far.node)
            if network.inboxes is not None and not self.loops_back:
                self.far_inbox = far.node.queue_index
            self._hand_over(packet)

    def _delay_ps(self, leaves_ps: int) -> int:
        """What the faults add to a packet's latency, or -1 if it is lost."""
        total_ps = 0
        for number in range(len(self.faults)):
            start_ps, end_ps, loss, delay_ps = self.faults[number]
            if start_ps <= leaves_ps < end_ps:
                if scramble(self.stream + number, self.packets) < loss:
                    return -1
                total_ps += delay_ps
        return total_ps

    def _record(self, packet: Packet, size_bytes: int, leaves_ps: int, lost: bool) -> None:
        words = self.network.recorder.packets
        for word in (
            *(packet.source, packet.target, self.cable, packet.kind, packet.message, packet.first),
            *(packet.count, size_bytes, packet.priority, packet.entropy, packet.marked, leaves_ps),
            -1 if lost else packet.tail_ps,
        ):
            words.put(word)


def _address_of(packet: Packet) -> int:
    address: int = cython.cast(cython.Py_ssize_t, cython.cast(Address, packet))
    return address
