"""The sending side of a chip's NICs: which packet leaves next, and by which port.

A port with room takes the next flow in turn, of the highest priority that is not paused, and the
flow reads a train from memory. Nothing is buffered: a packet that is sent again is read again.
"""

from collections.abc import Callable

import cython

from maiaray.emulator.fabric import packets
from maiaray.emulator.fabric.congestion import Congestion
from maiaray.emulator.fabric.flows import Connection, Flow, Outlet
from maiaray.emulator.fabric.network import WAKE, Network, Node, Port
from maiaray.emulator.fabric.packets import Packet
from maiaray.emulator.fabric.plan import cable_key
from maiaray.emulator.fabric.transfers import Transfer
from maiaray.emulator.isa.program import ANY_PATH, SWITCHED_PATH
from maiaray.emulator.sim.events import NEVER_PS

if not cython.compiled:
    from maiaray.emulator.sim.bandwidth import book_route
    from maiaray.emulator.sim.pointers import Address
    from maiaray.emulator.sim.resources import carry_ps

_DATA, _WAKE, _NEVER_PS = packets.DATA, WAKE, NEVER_PS
_ANY_PATH, _SWITCHED_PATH = ANY_PATH, SWITCHED_PATH
_TRAINS_PER_WINDOW, _TRAINS_PER_REST, _TRAINS_PER_MESSAGE = 4, 16, 64
_MOST_PASSED = 8


class Egress(Node):
    def __init__(self, network: Network, rank: int) -> None:
        plan = network.plan
        Node.__init__(self, network, plan.chips[rank])
        self.rank = rank
        self.pace = plan.pace(rank, stops=False)
        """While its chip is down, a NIC loses packets instead of waiting."""
        self.tray_chips = plan.wiring.tray_chips
        self.payload_bytes = network.payload_bytes
        self.train_packets = plan.train_packets
        self.outlets: list[Outlet] = []
        self.first_in_tray = self.number - self.number % self.tray_chips
        self.direct_outlets: list[Outlet | None] = [None] * self.tray_chips
        tray = range(self.first_in_tray, self.first_in_tray + self.tray_chips)
        self.linked = [n == self.number or plan.wiring.links(self.number, n) > 0 for n in tray]
        """What a chip sends to itself loops back."""
        self.connections: dict[int, Connection] = {}
        self.flows: list[Flow] = []
        self.sent_bytes = 0
        self.background_channel = plan.channels
        self.background_bytes = 0
        """The part of those that went on that channel or a later one."""
        self.data_packets = 0
        self.scheme: Callable[[int, int, bool, int, int, int], Congestion] | None = None
        """A user's, in place of the built-in congestion control."""
        self.switched_outlet: Outlet | None = None
        self.events.footprint.add_object(self.linked)
        self.events.footprint.add_object(self.direct_outlets)

    def outlet(self, peer: int, switched: bool) -> Outlet | None:
        """None if the chips have no direct link, or for the way through a switch to itself."""
        if not switched:
            chip = self.network.chips[peer]
            place = chip - self.first_in_tray
            if not (0 <= place < self.tray_chips and self.linked[place]):
                return None
            if self.direct_outlets[place] is None:
                cables = self.network.plan.cables(self.number, [chip]) or [cable_key(chip, chip, 0)]
                self.direct_outlets[place] = self._new_outlet(cables, False)
            return self.direct_outlets[place]
        if self.switched_outlet is None:
            plan = self.network.plan
            cables = plan.cables(self.number, plan.above(self.number))
            self.switched_outlet = self._new_outlet(cables, True)
        return None if peer == self.rank else self.switched_outlet

    def connection(self, peer: int, priority: int, path: int, guest: int) -> Connection:
        key = (((((guest << 17) | peer) << 3) | priority) << 2) | path
        connection = self.connections.get(key)
        if connection is None:
            connection = Connection(peer, priority, path, guest)
            direct = self._new_flow(connection, self.outlet(peer, False))
            switched = self._new_flow(connection, self.outlet(peer, True))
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

    def is_open(self, peer: int, outlet: Outlet | None, port: Port | None) -> bool:
        """Whether the port, or else any of the outlet's, is known to lead to the peer."""
        routes = self.network.routes
        if outlet is None or routes is None or peer == self.rank:
            return outlet is not None
        chip = self.network.chips[peer]
        cables = routes.open_cables(self.events.now_ps, self.number, chip, outlet.switched)
        # With no way known, any is as good as another, and the timers do the rest.
        return len(cables) > 0 if port is None else not cables or port.cable in cables

    def send_control(self, packet: Packet, switched: bool, ready_ps: int) -> None:
        """By the way asked for, unless only the other is open."""
        peer = packet.target
        outlet = self.outlet(peer, switched)
        if not self.is_open(peer, outlet, None):
            other = self.outlet(peer, not switched)
            if outlet is None or self.is_open(peer, other, None):
                outlet = other
        assert outlet is not None
        ports = outlet.ports
        outlet.control_turn += 1
        while not self.is_open(peer, outlet, ports[outlet.control_turn % len(ports)]):
            outlet.control_turn += 1
        packet.entropy = outlet.control_turn // len(ports) & 0xFFFF
        ports[outlet.control_turn % len(ports)].send_control(packet, ready_ps)

    def stir(self, connection: Connection) -> None:
        """Send whatever a connection now can."""
        if self._enlist(connection.first):
            assert connection.first is not None
            self.pump(connection.first.outlet)
        if self._enlist(connection.second):
            assert connection.second is not None
            self.pump(connection.second.outlet)

    def resume(self, port: Port) -> None:
        assert self.switched_outlet is not None
        self.pump(self.switched_outlet)

    def wake(self, index: int) -> None:
        outlet = self.outlets[index]
        if outlet.wake_ps == self.events.now_ps:
            outlet.wake_ps = _NEVER_PS
            self.pump(outlet)

    def pump(self, outlet: Outlet) -> None:
        now_ps, ports = self.events.now_ps, outlet.ports
        passed = 0
        free_ps = _NEVER_PS
        while outlet.waiting and passed < len(ports):
            position = outlet.turn
            outlet.turn = position + 1 if position + 1 < len(ports) else 0
            passed += 1
            if not ports[position].has_room(now_ps):
                free_ps = min(free_ps, ports[position].line.free_ps)
            elif self._serve(outlet, position):
                passed = 0
        if outlet.waiting:
            self._wake_at(outlet, free_ps)

    def write(self, flow: Flow, position: int, send: Transfer, first: int, count: int) -> None:
        """Read packets from memory, and send them."""
        slot, now_ps, port = send.slot, self.events.now_ps, flow.outlet.ports[position]
        route = slot.route
        offset = first * self.payload_bytes
        size_bytes = min(slot.work - offset, count * self.payload_bytes)
        packet = self.network.take()
        packet.address(_DATA, self.rank, slot.peer, send.message)
        packet.sender = send.handle
        packet.receiver = send.far_handle
        packet.first = first
        packet.count = count
        packet.size_bytes = size_bytes
        packet.priority = flow.connection.priority
        packet.switched = flow.outlet.switched
        packet.entropy = flow.congestion.entropy(position // flow.outlet.ports_per_plane)
        flow.entropy = packet.entropy
        packet.sent_ps = now_ps
        packet.tail_ps = 0
        if send.content is not None:
            packet.payload = send.content[offset : offset + size_bytes]
        if flow.windowed:
            flow.in_flight_bytes += size_bytes
        read_ps = book_route(route, now_ps, size_bytes, 0)
        if self.pace is not None:
            took_ps = carry_ps(port.line, self.network.wire_bytes(packet))
            start_ps = max(port.line.free_ps, now_ps)
            port.line.free_ps = self.pace.end_ps(start_ps, took_ps) - took_ps
        arrives_ps = port.send_data(packet, read_ps, route.latency_ps)
        # Reads run ahead of the link by their latency at most, so a slow memory holds it up.
        port.line.free_ps = max(port.line.free_ps, read_ps - route.latency_ps)
        send.ready_ps = now_ps
        send.delivered_ps = max(send.delivered_ps, arrives_ps)

    def retry(self, flow: Flow, position: int) -> None:
        """Send the first of a flow's lost packets again."""

    def track(self, flow: Flow, send: Transfer, first: int) -> None:
        """A packet that can be lost has left."""

    def all_written(self, send: Transfer) -> None:
        """Each of a send's packets has left once."""

    def _serve(self, outlet: Outlet, position: int) -> bool:
        """Give a port to the next flow that may use it. False if there is none."""
        port = outlet.ports[position]
        rank = 0
        while outlet.waiting >> (rank + 1):
            rank += 1
        while rank >= 0:
            flow = None if port.paused >> (rank >> 1) & 1 else self._pick(outlet, position, rank)
            if flow is not None:
                self._take_turn(flow, position)
                return True
            rank -= 1
        return False

    def _pick(self, outlet: Outlet, position: int, rank: int) -> Flow | None:
        """The first that is not ahead on this plane, or else the one of a few that is least so.

        In strict turns, each flow could keep to the same planes, and collide there with others.
        """
        port, plane = outlet.ports[position], position // outlet.ports_per_plane
        best, before_best, least, tried = None, None, 0, 0
        before, flow = None, outlet.first(rank)
        while flow is not None and tried < _MOST_PASSED:
            if self.is_open(flow.connection.peer, outlet, port):
                lead = flow.congestion.lead(plane)
                if best is None or lead < least:
                    best, before_best, least = flow, before, lead
                tried = tried + 1 if lead > 0 else _MOST_PASSED
            before, flow = flow, flow.later
        if best is not None:
            outlet.remove(best, before_best, rank)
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
            self._wake_at(other.outlet, self.events.now_ps)

    def _write_next(self, flow: Flow, position: int) -> None:
        send = flow.connection.oldest
        assert send is not None
        count = min(send.packets - send.written, self.train_packets)
        if flow.windowed and count > 1:
            fitting = flow.congestion.window_bytes // (_TRAINS_PER_WINDOW * self.payload_bytes)
            count = min(count, max(fitting, 1))
        if 0 <= flow.connection.spill_bytes < send.slot.work:
            # Towards its end, a message that takes both ways is shared out more finely.
            count = min(count, (send.packets - send.written) // _TRAINS_PER_REST + 1)
        elif flow.windowed and flow.outlet.waiting:
            # Packets of different flows would alternate, so trains must be short beside messages.
            width = flow.outlet.ports[position].width
            count = min(count, max(send.packets // (_TRAINS_PER_MESSAGE * width), 1) * width)
        self.write(flow, position, send, send.written, count)
        if send.bitmap is not None:
            self.track(flow, send, send.written)
        if send.slot.peer != self.rank:
            self.data_packets += count
            left_bytes = send.slot.work - send.written * self.payload_bytes
            size_bytes = min(left_bytes, count * self.payload_bytes)
            self.sent_bytes += size_bytes
            if flow.connection.guest >= self.background_channel:
                self.background_bytes += size_bytes
        send.written += count
        if send.written == send.packets:
            flow.connection.remove_oldest(send)
            self.all_written(send)

    def _enlist(self, flow: Flow | None) -> bool:
        if flow is None or flow.listed or not self._wants(flow):
            return False
        connection = flow.connection
        spills = flow is connection.second and self._is_usable(connection.first)
        flow.outlet.append(flow, 2 * connection.priority + (0 if spills else 1))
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
            left_bytes = send.slot.work - send.written * self.payload_bytes
            spills = 0 <= connection.spill_bytes < left_bytes
            # A window that has closed is the sign of a bad path.
            closed = first.congestion.window_bytes == first.congestion.least_bytes
            if not (spills or (closed and self.network.lossy)):
                return False
        return self._is_usable(flow)

    def _is_usable(self, flow: Flow | None) -> bool:
        return flow is not None and self.is_open(flow.connection.peer, flow.outlet, None)

    def _wake_at(self, outlet: Outlet, time_ps: int) -> None:
        if time_ps < outlet.wake_ps:
            outlet.wake_ps = time_ps
            self.at(time_ps, outlet.index, _WAKE)

    def _new_outlet(self, cables: list[int], switched: bool) -> Outlet:
        ports = [self.network.port(cable) for cable in cables]
        planes = self.network.plan.planes if switched else 1
        outlet = Outlet(ports, len(self.outlets), switched, planes)
        self.outlets.append(outlet)
        for each in (self.outlets, outlet, ports):
            self.events.footprint.add_object(each)
        return outlet

    def _new_flow(self, connection: Connection, outlet: Outlet | None) -> Flow | None:
        if outlet is None:
            return None
        plan = self.network.plan
        planes = plan.planes if outlet.switched and not plan.grouped else 0
        lossy = self.network.lossy and connection.peer != self.rank
        # On direct links a window serves only to back off after a loss.
        most_bytes = (
            plan.system.fabric.window_bytes if outlet.switched else plan.direct_window_bytes
        )
        if self.scheme is None or not (outlet.switched or lossy):
            congestion = Congestion(plan.system.fabric, most_bytes, planes)
        else:
            congestion = self.scheme(
                self.rank, connection.peer, outlet.switched, connection.priority, most_bytes, planes
            )
        flow = Flow(connection, outlet, congestion, lossy)
        flow.index = len(self.flows)
        self.flows.append(flow)
        self.events.footprint.add_object(flow)
        if flow.windowed:
            self.events.footprint.add(cython.cast(Address, congestion), 96)
        return flow
