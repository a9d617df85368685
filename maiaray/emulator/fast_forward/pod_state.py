"""Visits a whole partition: its events, chips, NICs, switches, and the packets between them.

It is for a fabric that loses nothing, so no timer is set. All that is on its way through the fabric
must move with the period.
"""

from collections.abc import Mapping, Sequence
from math import frexp, ldexp

import cython

from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.fabric import network as fabric
from maiaray.emulator.fabric import packets
from maiaray.emulator.fabric.flows import Connection, Flow, PortGroup
from maiaray.emulator.fabric.network import FabricNode, PacketNetwork, Port
from maiaray.emulator.fabric.packets import Packet
from maiaray.emulator.fabric.parallel_links import ParallelLinks
from maiaray.emulator.fabric.switch import PortQueue, Switch
from maiaray.emulator.fabric.transfers import NicTransfer
from maiaray.emulator.fabric.transport import Nic
from maiaray.emulator.fast_forward.chip_state import ChipWalk
from maiaray.emulator.fast_forward.outline import Outline
from maiaray.emulator.fast_forward.stand_ins import Follower
from maiaray.emulator.fast_forward.walk import StateWalk
from maiaray.emulator.sim.events import NEVER_PS, event_order

if not cython.compiled:
    from maiaray.emulator.sim.event_struct import Event
    from maiaray.emulator.sim.pointers import Address

_ARRIVE, _WAKE, _DATA, _ADDRESS = fabric.ARRIVE, fabric.WAKE, packets.DATA, packets.ADDRESS
_NEVER_PS, _SOURCE_SPAN = NEVER_PS, event_order(0, 1, 0)


class PodWalk:
    def __init__(self, walk: StateWalk, network: PacketNetwork) -> None:
        self.walk, self.network = walk, network
        self._channels, self._is_grouped = network.plan.channels, network.plan.grouped
        self.chips = ChipWalk(walk)
        self._order_steps: dict[int, int] = {}
        """By an order's phase and source: how many events that source numbers in a period."""
        self._message_steps: dict[tuple[int, int, int], int] = {}
        """By sender, receiver and channel: how far the messages' numbers go up in a period."""

    def visit(self, chips: Sequence[Chip], outlines: Mapping[int, Outline]) -> None:
        """The `chips` that have a program, and their `outlines` by rank."""
        walk, network = self.walk, self.network
        for chip in chips:
            chip.catch_up()
            self.chips.glance(chip)
        walk.same(network.pending)
        walk.same(len(network.ports))
        for node in network.nodes.values():
            self._visit_counters(node)
        for node in network.nodes.values():
            if isinstance(node, Nic):
                nic = node
                if nic.rank in outlines:
                    self.chips.visit(nic.chip, outlines[nic.rank])
                self._visit_nic(nic)
            self._visit_events(node)
        self._visit_transfers()
        for port in network.ports.values():
            self._visit_port(port)

    def _visit_counters(self, node: FabricNode) -> None:
        node.order = self._visit_counter(node.order)
        node.packet_order = self._visit_counter(node.packet_order)
        if not isinstance(node, Nic):
            return
        nic, walk = node, self.walk
        nic.chip.order = self._visit_counter(nic.chip.order)
        walk.same(len(nic.streams))
        for stream in nic.streams.values():
            peer, channel = divmod(stream.key, nic.channels)
            stream.sends = self._visit_messages(stream.sends, (nic.rank, peer, channel))
            stream.receives = self._visit_messages(stream.receives, (peer, nic.rank, channel))

    def _visit_counter(self, order: int) -> int:
        step = self.walk.change(order)
        self._order_steps[order // _SOURCE_SPAN] = step
        return order + self.walk.periods * step

    def _visit_messages(self, count: int, key: tuple[int, int, int]) -> int:
        """Both ends of a stream must keep pace."""
        step = self.walk.change(count)
        numbers = step * self._channels
        self.walk.require(self._message_steps.setdefault(key, numbers) == numbers)
        return count + self.walk.periods * step

    def _order(self, order: int, moves: bool) -> int:
        return self.walk.shifted(order, self._order_steps[order // _SOURCE_SPAN] if moves else 0)

    def _message_step(self, sender: int, receiver: int, message: int) -> int:
        return self._message_steps.get((sender, receiver, message % self._channels), 0)

    def _visit_events(self, node: FabricNode) -> None:
        walk, queue = self.walk, node.events
        if self.network.inboxes is not None:
            self.network.inboxes.empty_into(node.queue_index, queue)
        walk.same(queue.count())
        events: Event = queue.in_order()
        for at in range(queue.count()):
            event = events + at
            walk.same(event.order // _SOURCE_SPAN)
            if event.handler != cython.cast(Address, node):
                self.chips.visit_event(event, self._order_steps[event.order // _SOURCE_SPAN])
                continue
            event.time_ps = walk.time(event.time_ps, True)
            event.order = self._order(event.order, True)
            kind = event.argument & 7
            walk.same(event.argument if kind == _WAKE else kind)
            if kind == _ARRIVE:
                self._visit_packet(cython.cast(Packet, cython.cast(Address, event.argument)))
            elif kind != _WAKE:
                self._visit_name(self.network.transfers[event.argument >> 3])

    def _visit_nic(self, nic: Nic) -> None:
        walk = self.walk
        nic.sent_bytes, nic.data_packets = walk.count(nic.sent_bytes), walk.count(nic.data_packets)
        for stream in nic.streams.values():
            step = self._message_step(nic.rank, stream.key // nic.channels, stream.key)
            stream.highest = walk.shifted(stream.highest, step)
            self._visit_list(stream.oldest)
        walk.same(len(nic.port_groups))
        for group in nic.port_groups:
            self._visit_group(group)
        walk.same(len(nic.connections))
        for connection in nic.connections.values():
            self._visit_connection(connection)

    def _visit_group(self, group: PortGroup) -> None:
        walk = self.walk
        walk.same(group.turn)
        walk.same(group.links_used)
        group.idle_ps = walk.free(group.idle_ps)
        walk.same(group.control_turn % len(group.ports))
        group.control_turn = walk.count(group.control_turn)
        group.wake_ps = walk.time(group.wake_ps, group.wake_ps < _NEVER_PS)
        walk.same(group.waiting)
        level = 0
        while group.waiting >> level:
            flow = group.first(level)
            while flow is not None:
                walk.same(flow.index)
                flow = flow.later
            walk.same(-1)
            level += 1

    def _visit_connection(self, connection: Connection) -> None:
        self._visit_list(connection.oldest)
        for flow in (connection.direct, connection.switched):
            if flow is not None:
                self._visit_flow(flow)

    def _visit_flow(self, flow: Flow) -> None:
        walk, congestion = self.walk, flow.congestion
        moves = walk.change(flow.heard_ps) != 0
        flow.heard_ps = walk.time(flow.heard_ps, moves)
        flow.sampled_ps = walk.time(flow.sampled_ps, moves)
        walk.same(flow.in_flight_bytes)
        walk.same(flow.round_trip_ps)
        walk.same(congestion.window_bytes)
        walk.same(congestion.regain_bytes)
        fraction, exponent = frexp(congestion.credit)
        walk.same(int(ldexp(fraction, 53)))
        walk.same(exponent)
        # Each packet that has a choice of paths draws one.
        walk.same(congestion.sent)

    def _visit_list(self, transfer: NicTransfer | None) -> None:
        while transfer is not None:
            self._visit_name(transfer)
            transfer = transfer.later
        self.walk.same(-1)

    def _visit_name(self, transfer: NicTransfer) -> int:
        """Which transfer it is. Gives its message's number after all the periods."""
        rank, peer, sending = transfer.rank, transfer.peer, transfer.sending
        self.walk.same((rank * len(self.network.chips) + peer) * 2 + sending)
        if sending:
            step = self._message_step(rank, peer, transfer.message)
        else:
            step = self._message_step(peer, rank, transfer.message)
        return self.walk.shifted(transfer.message, step)

    def _visit_transfers(self) -> None:
        walk, channels, open_ones = self.walk, self._channels, []
        for transfer in self.network.transfers:
            if transfer.rank >= 0:
                ends = (
                    transfer.rank * len(self.network.chips) + transfer.peer
                ) * 2 + transfer.sending
                open_ones.append((ends, transfer.message % channels, transfer.message, transfer))
        walk.same(len(open_ones))
        open_ones.sort()
        for each in open_ones:
            transfer = each[3]
            moves = walk.change(transfer.message) != 0
            transfer.message = self._visit_name(transfer)
            walk.same(transfer.packets)
            walk.same(transfer.size_bytes)
            transfer.addressed_ps = walk.time(transfer.addressed_ps, moves)
            if not transfer.packets:
                continue
            self._visit_entry(transfer, moves)
            transfer.order = self._order(transfer.order, moves)
            walk.same(transfer.written)
            walk.same(transfer.arrived)
            walk.same(transfer.round_trip_ps)
            transfer.ready_ps = walk.time(transfer.ready_ps, moves)
            transfer.delivered_ps = walk.time(transfer.delivered_ps, moves)
            transfer.acknowledged_ps = walk.time(transfer.acknowledged_ps, moves)

    def _visit_entry(self, transfer: NicTransfer, moves: bool) -> None:
        walk, entry = self.walk, transfer.entry
        if not isinstance(transfer.owner, Follower):
            self.chips.visit_reference(entry)
            return
        # A copy of the leader's, which is visited with its queue.
        entry.identity, entry.operation = walk.count(entry.identity), walk.count(entry.operation)
        entry.start_ps = walk.time(entry.start_ps, moves)

    def _visit_packet(self, packet: Packet) -> None:
        walk = self.walk
        walk.same(32 * packet.kind + 4 * packet.priority + 2 * packet.switched + packet.marked)
        walk.same(packet.cable)
        walk.same(packet.source)
        walk.same(packet.target)
        walk.same(packet.first)
        walk.same(packet.count)
        walk.same(packet.size_bytes)
        if packet.kind == _DATA:
            walk.same(packet.entropy if self._is_grouped else 0)
            step = self._message_step(packet.source, packet.target, packet.message)
        else:
            step = self._message_step(packet.target, packet.source, packet.message)
        packet.message = walk.shifted(packet.message, step * (packet.kind <= _ADDRESS))
        packet.order = self._order(packet.order, True)
        packet.arrival_ps = walk.time(packet.arrival_ps, True)
        packet.tail_ps = walk.time(packet.tail_ps, True)
        packet.sent_ps = walk.time(packet.sent_ps, True)
        packet.landed_ps = walk.time(packet.landed_ps, True)

    def _visit_port(self, port: Port) -> None:
        walk = self.walk
        port.line.free_ps = walk.free(port.line.free_ps)
        port.line.carried_bytes = walk.count(port.line.carried_bytes)
        port.received_bytes = walk.count(port.received_bytes)
        if isinstance(port.node, Switch) and not self._is_grouped:
            # Among single links, a switch chooses by each packet's entropy.
            walk.same(port.packets)
            walk.same(port.received_bytes)
        port.packets = walk.count(port.packets)
        walk.same(port.paused)
        if port.paused:
            port.paused_since_ps = walk.time(port.paused_since_ps, True)
        port.paused_ps, port.pauses = walk.count(port.paused_ps), walk.count(port.pauses)
        walk.same(port.queue is None)
        if port.queue is not None:
            self._visit_port_queue(port.queue)

    def _visit_port_queue(self, queue: PortQueue) -> None:
        walk = self.walk
        walk.same(512 * queue.waiting + 2 * queue.pausing + queue.waking)
        queue.marks = walk.count(queue.marks)
        queue.waited_kib_ns = walk.count(queue.waited_kib_ns)
        queue.waited_byte_ps = walk.count(queue.waited_byte_ps)
        for priority in range(8 * (queue.waiting != 0)):
            address = queue.lane(priority).oldest
            while address:
                packet = cython.cast(Packet, address)
                self._visit_packet(packet)
                packet.queued_ps = walk.time(packet.queued_ps, True)
                address = packet.later
            walk.same(-1)
        if queue.links is not None:
            self._visit_links(queue.links, queue.waiting != 0)

    def _visit_links(self, links: ParallelLinks, is_queued: bool) -> None:
        walk = self.walk
        is_over = not is_queued and links.busy_until_ps <= walk.now_ps
        walk.same(is_over)
        if is_over:
            return
        links.busy_until_ps = self._visit_free(links.busy_until_ps, is_queued)
        walk.same(links.only_flow)
        if links.only_flow >= 0:
            links.even_ps = walk.time(links.even_ps, True)
            walk.same(links.spare)
            walk.same(links.spare_last_ps)
            walk.same(links.spare_entropy)
            return
        for link in range(links.port.width):
            links.free_ps[link] = self._visit_free(links.free_ps[link], is_queued)
        walk.same(len(links.turns))
        for flow, turn in links.turns.items():
            walk.same(flow)
            walk.same(turn)

    def _visit_free(self, free_ps: int, is_queued: bool) -> int:
        """A queued train is booked from its arrival, so past times then count too."""
        return self.walk.time(free_ps, True) if is_queued else self.walk.free(free_ps)
