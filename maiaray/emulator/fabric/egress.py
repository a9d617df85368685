"""The sending side of a chip's NICs: which packet leaves next, and by which port.

A port with room takes the next flow in turn, of the highest priority that is not paused, and the
flow reads a train from memory. Nothing is buffered: a packet that is sent again is read again.
"""

from collections.abc import Callable

import cython

from maiaray.emulator.fabric import packets
from maiaray.emulator.fabric.congestion import Congestion
from maiaray.emulator.fabric.flows import Connection, Flow, PortGroup
from maiaray.emulator.fabric.network import WAKE, FabricNode, PacketNetwork, Port
from maiaray.emulator.fabric.packets import Packet
from maiaray.emulator.fabric.plan import cable_key
from maiaray.emulator.fabric.transfers import NicTransfer
from maiaray.emulator.isa.program import ANY_PATH, SWITCHED_PATH
from maiaray.emulator.sim.events import NEVER_PS

if not cython.compiled:
    from maiaray.emulator.sim.pointers import Address
    from maiaray.emulator.sim.resource_structs import carry_ps

_DATA, _WAKE, _NEVER_PS = packets.DATA, WAKE, NEVER_PS
_EVEN, _ANY_LINK, _FIRST_LINK = packets.EVEN, packets.ANY_LINK, packets.FIRST_LINK
_ANY_PATH, _SWITCHED_PATH = ANY_PATH, SWITCHED_PATH
_TRAINS_PER_WINDOW, _TRAINS_PER_REST, _TRAINS_PER_MESSAGE = 4, 16, 64
_MOST_PASSED = 8
_FEW_ROUNDS = 20
"""A message of more rounds of the links is taken to load them evenly, which is 2% too quick."""
_FEW_CHIPS, _SHORT_TRAIN = 64, 4
_CROWD = 8
"""Among fewer flows, collisions within a round cost less than a packet or two."""


class Egress(FabricNode):
    def __init__(self, network: PacketNetwork, rank: int) -> None:
        plan = network.plan
        FabricNode.__init__(self, network, plan.chips[rank])
        self.rank = rank
        self.slowdown = plan.slowdown(rank, stops=False)
        """While its chip is down, a NIC loses packets instead of waiting."""
        self.tray_chips = plan.wiring.tray_chips
        self.trains_collide = plan.trains_collide
        self.straddles_racks = len(plan.racks) > 1 and len(plan.chips) <= _FEW_CHIPS
        self.payload_bytes = network.payload_bytes
        self.train_packets = plan.train_packets
        self.port_groups: list[PortGroup] = []
        self.first_in_tray = self.number - self.number % self.tray_chips
        self.direct_groups: list[PortGroup | None] = [None] * self.tray_chips
        tray = range(self.first_in_tray, self.first_in_tray + self.tray_chips)
        self.linked = [n == self.number or plan.wiring.links(self.number, n) > 0 for n in tray]
        """What a chip sends to itself loops back."""
        self.connections: dict[int, Connection] = {}
        self.flows: list[Flow] = []
        self.sent_bytes = 0
        self.background_channel = plan.channels
        self.background_bytes = 0
        """The part of `sent_bytes` that went on `background_channel` or a later channel."""
        self.data_packets = 0
        self.scheme: Callable[[int, int, bool, int, int, int], Congestion] | None = None
        """Makes a user's congestion control, which replaces the built-in one."""
        self.switched_group: PortGroup | None = None
        self.events.footprint.add_object(self.linked)
        self.events.footprint.add_object(self.direct_groups)

    def group(self, peer: int, switched: bool) -> PortGroup | None:
        """The ports to a peer. None if there is no direct link, or for a switched loopback."""
        if not switched:
            chip = self.network.chips[peer]
            place = chip - self.first_in_tray
            if not (0 <= place < self.tray_chips and self.linked[place]):
                return None
            if self.direct_groups[place] is None:
                cables = self.network.plan.cables(self.number, [chip]) or [cable_key(chip, chip, 0)]
                self.direct_groups[place] = self._new_group(cables, False)
            return self.direct_groups[place]
        if self.switched_group is None:
            plan = self.network.plan
            cables = plan.cables(self.number, plan.above(self.number))
            self.switched_group = self._new_group(cables, True)
        return None if peer == self.rank else self.switched_group

    def connection(self, peer: int, priority: int, path: int, replay_channel: int) -> Connection:
        key = (((((replay_channel << 17) | peer) << 3) | priority) << 2) | path
        connection = self.connections.get(key)
        if connection is None:
            connection = Connection(peer, priority, path, replay_channel)
            direct = self._new_flow(connection, self.group(peer, False))
            switched = self._new_flow(connection, self.group(peer, True))
            connection.direct, connection.switched = direct, switched
            goes_round = direct is None or (path == _SWITCHED_PATH and switched is not None)
            connection.first = switched if goes_round else direct
            connection.second = direct if goes_round else switched
            if direct is not None and path == _ANY_PATH:
                chip = self.network.chips[peer]
                connection.spill_bytes = self.network.plan.spill_bytes(self.number, chip)
            self.connections[key] = connection
            self.events.footprint.add_object(connection)
        return connection

    def is_open(self, peer: int, group: PortGroup | None, port: Port | None) -> bool:
        """Whether `port`, or without one any port of the group, is known to reach the peer."""
        routes = self.network.routes
        if group is None or routes is None or peer == self.rank:
            return group is not None
        chip = self.network.chips[peer]
        cables = routes.open_cables(self.events.now_ps, self.number, chip, group.switched)
        # With no way known, any is as good as another, and the timers do the rest.
        return len(cables) > 0 if port is None else not cables or port.cable in cables

    def send_control(self, packet: Packet, switched: bool, ready_ps: int) -> None:
        """Send over the direct or switched path as asked, unless only the other is up."""
        peer = packet.target
        group = self.group(peer, switched)
        if not self.is_open(peer, group, None):
            other = self.group(peer, not switched)
            if group is None or self.is_open(peer, other, None):
                group = other
        assert group is not None
        ports = group.ports
        group.control_turn += 1
        if len(ports) == 1 and self.network.routes is None:
            packet.entropy = group.control_turn & 0xFFFF
            ports[0].send_control(packet, ready_ps)
            return
        while not self.is_open(peer, group, ports[group.control_turn % len(ports)]):
            group.control_turn += 1
        packet.entropy = group.control_turn // len(ports) & 0xFFFF
        ports[group.control_turn % len(ports)].send_control(packet, ready_ps)

    def send_ready(self, connection: Connection) -> None:
        """Send whatever a connection now can."""
        if self._enlist(connection.first):
            assert connection.first is not None
            self.pump(connection.first.group)
        if self._enlist(connection.second):
            assert connection.second is not None
            self.pump(connection.second.group)

    def resume(self, port: Port) -> None:
        assert self.switched_group is not None
        self.pump(self.switched_group)

    def wake(self, index: int) -> None:
        group = self.port_groups[index]
        if group.wake_ps == self.events.now_ps:
            group.wake_ps = _NEVER_PS
            self.pump(group)

    def pump(self, group: PortGroup) -> None:
        now_ps, ports = self.events.now_ps, group.ports
        passed = 0
        free_ps = _NEVER_PS
        while group.waiting and passed < len(ports):
            position = group.turn
            group.turn = position + 1 if position + 1 < len(ports) else 0
            passed += 1
            if not ports[position].has_room(now_ps):
                free_ps = min(free_ps, ports[position].line.free_ps)
            elif self._serve(group, position):
                passed = 0
        if group.waiting:
            self._wake_at(group, free_ps)

    def write(self, flow: Flow, position: int, send: NicTransfer, first: int, count: int) -> None:
        """Read packets from memory, and send them."""
        entry, now_ps, port = send.entry, self.events.now_ps, flow.group.ports[position]
        route = entry.route
        offset = first * self.payload_bytes
        size_bytes = min(entry.work - offset, count * self.payload_bytes)
        packet = self.network.take()
        packet.address(_DATA, self.rank, entry.peer, send.message)
        packet.sender = send.handle
        packet.receiver = send.far_handle
        packet.first = first
        packet.count = count
        packet.size_bytes = size_bytes
        packet.priority = flow.connection.priority
        packet.switched = flow.group.switched
        packet.entropy = flow.congestion.entropy(position // flow.group.ports_per_plane)
        if self.trains_collide and flow.group.switched:
            packet.entropy = self._spread(flow.group, port, send, count)
        flow.entropy = packet.entropy
        packet.sent_ps = now_ps
        packet.tail_ps = 0
        if send.content is not None:
            packet.payload = send.content[offset : offset + size_bytes]
        if flow.windowed:
            flow.in_flight_bytes += size_bytes
        read_ps = send.owner.carry(entry, size_bytes)
        if self.slowdown is not None:
            took_ps = carry_ps(port.line, self.network.wire_bytes(packet))
            start_ps = max(port.line.free_ps, now_ps)
            port.line.free_ps = self.slowdown.end_ps(start_ps, took_ps) - took_ps
        is_last = self.trains_collide and count > 1 and first + count == send.packets
        if is_last and flow.group.switched and flow.group.waiting:
            packet.tail_ps = self._last_turn_ps(flow, port, count, read_ps) + route.latency_ps
        arrives_ps = port.send_data(packet, read_ps, route.latency_ps)
        # Reads run ahead of the link by their latency at most, so a slow memory holds it up.
        port.line.free_ps = max(port.line.free_ps, read_ps - route.latency_ps)
        send.ready_ps = now_ps
        send.delivered_ps = max(send.delivered_ps, arrives_ps)

    def retry(self, flow: Flow, position: int) -> None:
        """Send the first of a flow's lost packets again."""

    def track(self, flow: Flow, send: NicTransfer, first: int) -> None:
        """A packet that can be lost has left."""

    def all_written(self, send: NicTransfer) -> None:
        """Each of a send's packets has left once."""

    def _spread(self, group: PortGroup, port: Port, send: NicTransfer, count: int) -> int:
        """A train's entropy, which says how it lies on the links.

        NICs that start together fill their links in the same order. They fall out of step for good
        once their links have been full, with two packets each.
        """
        now_ps, full = self.events.now_ps, 2 * port.width
        if send.packets >= full:
            group.links_used = full
        if group.links_used == full:
            return _EVEN if send.packets > _FEW_ROUNDS * port.width else _ANY_LINK
        link = group.links_used if now_ps < group.idle_ps else 0
        group.idle_ps = max(port.line.free_ps, now_ps) + (count // port.width + 1) * port.packet_ps
        group.links_used = min(link + count, full)
        return _FIRST_LINK + link % port.width if group.links_used < full else _ANY_LINK

    def _last_turn_ps(self, flow: Flow, port: Port, count: int, read_ps: int) -> int:
        """When a message's last packet would leave if the waiting flows took turns by the packet.

        A train goes ahead of them whole. Messages that end together would then end one by one, and
        make room in their queue too soon.
        """
        other = flow.group.first(2 * flow.connection.priority + 1)
        ahead = count - 1
        while other is not None:
            send = other.connection.oldest
            if send is not None:
                left = count if send.later is not None else send.packets - send.written
                ahead += min(left, count - 1)
            other = other.later
        start_ps = max(port.line.free_ps, self.events.now_ps, read_ps)
        return start_ps + ahead // port.width * port.packet_ps

    def _serve(self, group: PortGroup, position: int) -> bool:
        """Give a port to the next flow that may use it. False if there is none."""
        port = group.ports[position]
        level = 0
        while group.waiting >> (level + 1):
            level += 1
        while level >= 0:
            flow = None if port.paused >> (level >> 1) & 1 else self._pick(group, position, level)
            if flow is not None:
                self._take_turn(flow, position)
                return True
            level -= 1
        return False

    def _pick(self, group: PortGroup, position: int, level: int) -> Flow | None:
        """The first flow within its share of this plane, or else the least over it among a few.

        With strict round robin, each flow could keep to the same planes, and collide there with
        others.
        """
        port, plane = group.ports[position], position // group.ports_per_plane
        best, before_best, least, tried = None, None, 0, 0
        before, flow = None, group.first(level)
        while flow is not None and tried < _MOST_PASSED:
            if self.is_open(flow.connection.peer, group, port):
                lead = flow.congestion.lead(plane)
                if best is None or lead < least:
                    best, before_best, least = flow, before, lead
                tried = tried + 1 if lead > 0 else _MOST_PASSED
            before, flow = flow, flow.later
        if best is not None:
            group.remove(best, before_best, level)
        return best

    def _take_turn(self, flow: Flow, position: int) -> None:
        connection = flow.connection
        if self._wants(flow):
            if flow.retries:
                self.retry(flow, position)
            else:
                self._write_next(flow, position)
        self._enlist(flow)
        other = connection.direct if flow is connection.switched else connection.switched
        if self._enlist(other):
            assert other is not None
            self._wake_at(other.group, self.events.now_ps)

    def _write_next(self, flow: Flow, position: int) -> None:
        send = flow.connection.oldest
        assert send is not None
        count = min(send.packets - send.written, self.train_packets)
        if flow.windowed and count > 1:
            fitting = flow.congestion.window_bytes // (_TRAINS_PER_WINDOW * self.payload_bytes)
            count = min(count, max(fitting, 1))
        if 0 <= flow.connection.spill_bytes < send.entry.work:
            # Towards its end, a message that takes both ways is shared out more finely.
            count = min(count, (send.packets - send.written) // _TRAINS_PER_REST + 1)
        elif flow.windowed and flow.group.waiting:
            # Packets of different flows would alternate, so trains must be short beside messages.
            width = flow.group.ports[position].width
            count = min(count, max(send.packets // (_TRAINS_PER_MESSAGE * width), 1) * width)
            if self.trains_collide and count > 1 and send.packets <= _FEW_ROUNDS * width:
                count = self._shortened(flow, send, count, width)
        self.write(flow, position, send, send.written, count)
        if send.bitmap is not None:
            self.track(flow, send, send.written)
        if send.entry.peer != self.rank:
            self.data_packets += count
            left_bytes = send.entry.work - send.written * self.payload_bytes
            size_bytes = min(left_bytes, count * self.payload_bytes)
            self.sent_bytes += size_bytes
            if flow.connection.replay_channel >= self.background_channel:
                self.background_bytes += size_bytes
        send.written += count
        if send.written == send.packets:
            flow.connection.remove_oldest(send)
            self.all_written(send)

    def _shortened(self, flow: Flow, send: NicTransfer, count: int, width: int) -> int:
        """A train's length, where whole rounds of the links would hide how a crowd collides."""
        most = count
        if self.straddles_racks:
            # The uplinks are barely overloaded, so a long train's burst would be marked or paused.
            most = min(most, max(width // 4, _SHORT_TRAIN))
        if not send.written:
            # Halfway through a round, flows have loaded the links the least evenly.
            most = min(most, (min(send.packets, width) + 1) // 2)
        return most if most < count and self._is_crowded(flow) else count

    def _is_crowded(self, flow: Flow) -> bool:
        other, count = flow.group.first(2 * flow.connection.priority + 1), 1
        while other is not None and count < _CROWD:
            other, count = other.later, count + 1
        return count == _CROWD

    def _enlist(self, flow: Flow | None) -> bool:
        if flow is None or flow.listed or not self._wants(flow):
            return False
        connection = flow.connection
        spills = flow is connection.second and self._is_usable(connection.first)
        flow.group.append(flow, 2 * connection.priority + (0 if spills else 1))
        return True

    def _wants(self, flow: Flow) -> bool:
        connection = flow.connection
        send, first = connection.oldest, connection.first
        if not flow.has_room():
            return False
        if flow.retries:
            return True
        if send is None:
            return False
        if flow is first:
            return self._is_usable(first) or not self._is_usable(connection.second)
        assert first is not None
        if self._is_usable(first):
            left_bytes = send.entry.work - send.written * self.payload_bytes
            spills = 0 <= connection.spill_bytes < left_bytes
            # A window that has closed is the sign of a bad path.
            closed = first.congestion.window_bytes == first.congestion.least_bytes
            if not (spills or (closed and self.network.lossy)):
                return False
        return self._is_usable(flow)

    def _is_usable(self, flow: Flow | None) -> bool:
        return flow is not None and self.is_open(flow.connection.peer, flow.group, None)

    def _wake_at(self, group: PortGroup, time_ps: int) -> None:
        if time_ps < group.wake_ps:
            group.wake_ps = time_ps
            self.at(time_ps, group.index, _WAKE)

    def _new_group(self, cables: list[int], switched: bool) -> PortGroup:
        ports = [self.network.port(cable) for cable in cables]
        planes = self.network.plan.planes if switched else 1
        group = PortGroup(ports, len(self.port_groups), switched, planes)
        self.port_groups.append(group)
        for each in (self.port_groups, group, ports):
            self.events.footprint.add_object(each)
        return group

    def _new_flow(self, connection: Connection, group: PortGroup | None) -> Flow | None:
        if group is None:
            return None
        plan = self.network.plan
        planes = plan.planes if group.switched and not plan.grouped else 0
        lossy = self.network.lossy and connection.peer != self.rank
        # On direct links a window serves only to back off after a loss.
        most_bytes = plan.system.fabric.window_bytes if group.switched else plan.direct_window_bytes
        if self.scheme is None or not (group.switched or lossy):
            congestion = Congestion(plan.system.fabric, most_bytes, planes)
        else:
            congestion = self.scheme(
                self.rank, connection.peer, group.switched, connection.priority, most_bytes, planes
            )
        flow = Flow(connection, group, congestion, lossy)
        flow.index = len(self.flows)
        self.flows.append(flow)
        self.network.pages.note(flow)
        self.events.footprint.add_object(flow)
        if flow.windowed:
            self.events.footprint.add(cython.cast(Address, congestion), 96)
        return flow
