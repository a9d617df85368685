"""A switch: queues by port and priority, marks, pauses, and ECMP on the entropy value."""

import cython

from maiaray.emulator.fabric import packets
from maiaray.emulator.fabric.network import WAKE, FabricNode, PacketNetwork, Port
from maiaray.emulator.fabric.packets import Packet
from maiaray.emulator.fabric.parallel_links import ParallelLinks
from maiaray.emulator.sim.clock import duration_ps
from maiaray.emulator.sim.random_hash import scramble

if not cython.compiled:
    from maiaray.emulator.fabric.switch_structs import PriorityLane
    from maiaray.emulator.sim.pointers import Address, prefetch

_DATA, _PAUSE, _RESUME, _WAKE = packets.DATA, packets.PAUSE, packets.RESUME, WAKE
KIB_NS = 1024 * 1000
"""In byte-picoseconds."""
_KIB_NS, _EVEN = KIB_NS, packets.EVEN


class PortQueue:
    """A port's egress queue, and the count of buffered bytes that came in by that port."""

    _lanes: list["PriorityLane"]

    def __init__(self, port: Port, index: int, links: ParallelLinks | None) -> None:
        self.port = port
        self.index = index
        self.links = links
        self.waiting = 0
        """A bit for each priority that has packets here."""
        self.waking = False
        self.pausing = 0
        self.total_bytes = 0
        self.most_bytes = 0
        self.waited_kib_ns = self.waited_byte_ps = 0
        """The two add up. One integer would overflow, and a float's sum depends on its order."""
        self.marks = 0
        self.drops = 0

    def lane(self, priority: int) -> PriorityLane:
        if not 0 <= priority < 8:
            raise IndexError(f"there is no priority {priority}")
        lane: PriorityLane = cython.cast(PriorityLane, cython.address(self._lanes[priority]))
        return lane

    def append(self, packet: Packet, size_bytes: int) -> None:
        lane = self.lane(packet.priority)
        packet.later = cython.NULL
        if lane.newest:
            cython.cast(Packet, lane.newest).later = cython.cast(Address, packet)
        else:
            lane.oldest = cython.cast(Address, packet)
            self.waiting |= 1 << packet.priority
        lane.newest = cython.cast(Address, packet)
        lane.queued_bytes += size_bytes
        self.total_bytes += size_bytes
        self.most_bytes = max(self.most_bytes, self.total_bytes)

    def pop(self) -> Packet | None:
        """The oldest of the highest priority that is not paused."""
        ready = self.waiting & ~self.port.paused
        if not ready:
            return None
        priority = 0
        while ready >> (priority + 1):
            priority += 1
        lane = self.lane(priority)
        packet: Packet = cython.cast(Packet, lane.oldest)
        lane.oldest = packet.later
        if packet.later:
            prefetch(packet.later, 128)
        else:
            lane.newest = cython.NULL
            self.waiting &= ~(1 << priority)
        return packet


class Switch(FabricNode):
    def __init__(self, network: PacketNetwork, number: int) -> None:
        FabricNode.__init__(self, network, number)
        plan = network.plan
        below, switch = plan.below(number), plan.system.switch
        down = plan.cables(number, below)
        self.cables = down + plan.cables(number, plan.above(number))
        self.by_position: list[PortQueue | None] = [None] * len(self.cables)
        self.queues: list[PortQueue] = []
        on_top = plan.wiring.tier(number) == 1
        self.first_chip = 0 if on_top else below[0]
        self.chips_each = plan.wiring.rack_chips if on_top else 1
        """Behind each node below."""
        self.chips = self.chips_each * len(below)
        self.down = len(down)
        self.parallel = len(down) // len(below)
        self.stream = scramble(network.seed, number)
        self.buffer_bytes = switch.buffer_bytes
        self.pause_bytes = switch.pause_bytes
        self.mark_bytes = switch.mark_bytes

    def arrive(self, packet: Packet) -> None:
        queue = self._route(packet)
        now_ps = self.events.now_ps
        if queue is None:
            self._drop(packet)
        elif packet.kind != _DATA:
            queue.port.send_control(packet, now_ps)
        elif not (queue.waiting or queue.port.paused) and queue.port.has_room(now_ps):
            self._forward(queue, packet)
        else:
            self._hold(queue, packet)

    def handle(self, kind: int, number: int) -> None:
        queue = self.queues[number]
        queue.waking = False
        self._serve(queue)

    def resume(self, port: Port) -> None:
        self._serve(self._queue(port))

    def _route(self, packet: Packet) -> PortQueue | None:
        """Like a CRC, the hash is linear in the entropy, so a run of values spreads evenly."""
        network = self.network
        chip = network.chips[packet.target]
        hashed = scramble(self.stream + packet.source, chip) + packet.entropy
        if network.routes is not None:
            cables = network.routes.open_cables(self.events.now_ps, self.number, chip, True)
            return self._queue(network.port(cables[hashed % len(cables)])) if cables else None
        chip -= self.first_chip
        if 0 <= chip < self.chips:
            position = chip // self.chips_each * self.parallel + hashed % self.parallel
        else:
            position = self.down + hashed % (len(self.cables) - self.down)
        queue = self.by_position[position]
        if queue is None:
            queue = self._queue(network.port(self.cables[position]))
            self.by_position[position] = queue
        return queue

    def _queue(self, port: Port) -> PortQueue:
        if port.queue is None:
            plan = self.network.plan
            # Between two racks, a spine's link carries just what one uplink already has.
            collides = port.width > 1 and (self.chips_each == 1 or len(plan.racks) > 2)
            links = ParallelLinks(port, plan) if collides else None
            port.queue = PortQueue(port, len(self.queues), links)
            self.queues.append(port.queue)
            self.events.footprint.add(cython.cast(Address, port.queue), 128)
        queue: PortQueue = port.queue
        return queue

    def _forward(self, queue: PortQueue, packet: Packet) -> None:
        port, ready_ps = queue.port, self.events.now_ps
        if packet.entropy != _EVEN and queue.links is not None:
            last_bytes = self.network.wire_bytes(packet) - (packet.count - 1) * port.packet_bytes
            last_ps = port.packet_ps
            if last_bytes < port.packet_bytes:
                last_ps = duration_ps(last_bytes, port.link_bytes_per_s)
            end_ps = queue.links.book(packet, last_ps)
            if packet.count == 1:
                ready_ps = max(ready_ps, end_ps - last_ps)
            elif end_ps:
                # A tail that is still on its way will find the same backlog on its link.
                even_ps = ((packet.count - 1) // port.width + 1) * port.packet_ps
                backlog_ps = max(end_ps - max(port.line.free_ps, ready_ps) - even_ps, 0)
                packet.tail_ps = max(packet.tail_ps + backlog_ps, end_ps - last_ps)
        port.send_data(packet, ready_ps, 0)

    def _hold(self, queue: PortQueue, packet: Packet) -> None:
        inlet, priority = self._queue(cython.cast(Port, packet.inlet)), packet.priority
        size_bytes = self.network.wire_bytes(packet)
        held_bytes = inlet.lane(priority).held_bytes + size_bytes
        if self.network.lossy and held_bytes > self.buffer_bytes:
            self._drop(packet)
            return
        inlet.lane(priority).held_bytes = held_bytes
        if held_bytes > self.pause_bytes * inlet.port.width and not inlet.pausing >> priority & 1:
            self._pause(inlet, priority, _PAUSE)
        packet.queued_ps = self.events.now_ps
        queue.append(packet, size_bytes)
        if not queue.waking:
            self._serve(queue)

    def _serve(self, queue: PortQueue) -> None:
        now_ps, port = self.events.now_ps, queue.port
        while port.has_room(now_ps):
            packet = queue.pop()
            if packet is None:
                return
            self._release(queue, packet)
            self._forward(queue, packet)
        if queue.waiting & ~port.paused and not queue.waking:
            queue.waking = True
            self.at(port.line.free_ps, queue.index, _WAKE)

    def _release(self, queue: PortQueue, packet: Packet) -> None:
        inlet, priority = self._queue(cython.cast(Port, packet.inlet)), packet.priority
        size_bytes = self.network.wire_bytes(packet)
        if queue.lane(priority).queued_bytes > self.mark_bytes * queue.port.width:
            packet.marked = True
            queue.marks += packet.count
        queue.lane(priority).queued_bytes -= size_bytes
        queue.total_bytes -= size_bytes
        waited_ps = self.events.now_ps - packet.queued_ps
        queue.waited_kib_ns += size_bytes * (waited_ps // _KIB_NS)
        queue.waited_byte_ps += size_bytes * (waited_ps % _KIB_NS)
        inlet.lane(priority).held_bytes -= size_bytes
        drained = 2 * inlet.lane(priority).held_bytes <= self.pause_bytes * inlet.port.width
        if drained and inlet.pausing >> priority & 1:
            self._pause(inlet, priority, _RESUME)

    def _pause(self, inlet: PortQueue, priority: int, kind: int) -> None:
        inlet.pausing ^= 1 << priority
        frame = self.network.take()
        frame.address(kind, -1, -1, -1)
        frame.priority = priority
        inlet.port.send_control(frame, self.events.now_ps)

    def _drop(self, packet: Packet) -> None:
        inlet = self._queue(cython.cast(Port, packet.inlet))
        inlet.drops += packet.count
        self.network.recycle(packet)
