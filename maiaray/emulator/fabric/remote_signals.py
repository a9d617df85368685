"""Signals to other chips' semaphores. Each takes effect once, however often it is sent."""

from collections.abc import Callable

from maiaray.emulator.chip.datapath import Datapath
from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.chip.route_table import RouteTable
from maiaray.emulator.fabric import packets
from maiaray.emulator.fabric.network import CONTROL_TIMER, PacketNetwork
from maiaray.emulator.fabric.packets import Packet
from maiaray.emulator.fabric.recovery import Recovery

_INCREMENT, _RECEIPT, _CONTROL_TIMER = packets.INCREMENT, packets.RECEIPT, CONTROL_TIMER


class Signals(Recovery):
    """A control timer's number is odd for a signal, and even for an address."""

    def __init__(self, network: PacketNetwork, rank: int, datapath: Datapath) -> None:
        Recovery.__init__(self, network, rank)
        system, slowdown = network.plan.kinds[rank], network.plan.slowdown(rank, stops=True)
        route_table = RouteTable(network.interconnect(rank), self.events)
        self.chip = Chip(rank, self.events, route_table, network.recorder, datapath, slowdown)
        self.startup_ps = system.nic.startup_ps
        self.listener: Callable[[int], None] | None = None
        """Takes the signals of replayed workloads, whose semaphores have negative numbers."""
        self.signals_sent = 0
        self.unconfirmed: dict[int, tuple[int, int, int, int]] = {}
        """The peer, semaphore, amount and tries of each that has no receipt yet."""
        self.applied: set[tuple[int, int]] = set()

    def can_lose(self, peer: int) -> bool:
        return self.network.lossy and peer != self.rank

    def signal(self, peer: int, semaphore: int, amount: int) -> None:
        self.signals_sent += 1
        self._send_signal(2 * self.signals_sent + 1, peer, semaphore, amount, 0)

    def repeat_signal(self, number: int) -> None:
        if number in self.unconfirmed:
            peer, semaphore, amount, tries = self.unconfirmed.pop(number)
            if not self.gives_up(peer, tries):
                self._send_signal(number, peer, semaphore, amount, tries)

    def take_signal(self, packet: Packet) -> None:
        semaphore, amount = packet.first, packet.size_bytes
        if not self.can_lose(packet.source):
            self.network.recycle(packet)
        else:
            name = (packet.source, packet.message)
            self.send_receipt(packet, packet.message)
            if name in self.applied:
                return
            self.applied.add(name)
        if semaphore < 0 and self.listener is not None:
            self.listener(-1 - semaphore)
        else:
            self.chip.take_signal(semaphore, amount)

    def send_request(self, packet: Packet, number: int, tries: int) -> None:
        """Send an address or a signal. Tries take the direct links and the switches in turn."""
        peer, ready_ps = packet.target, self.events.now_ps + self.startup_ps
        packet.switched = tries & 1 == 1
        self.send_control(packet, packet.switched, ready_ps)
        if self.can_lose(peer):
            self.at(ready_ps + self.backoff_ps(0, tries), number, _CONTROL_TIMER)

    def send_receipt(self, request: Packet, number: int) -> None:
        """`number` is that of the request's timer."""
        switched = request.switched
        request.address(_RECEIPT, self.rank, request.source, number)
        self.send_control(request, switched, self.events.now_ps)

    def _send_signal(self, number: int, peer: int, semaphore: int, amount: int, tries: int) -> None:
        if self.can_lose(peer):
            self.unconfirmed[number] = (peer, semaphore, amount, tries + 1)
        packet = self.network.take()
        packet.address(_INCREMENT, self.rank, peer, number)
        packet.first = semaphore
        packet.size_bytes = amount
        self.send_request(packet, number, tries)
