"""The links behind a switch's wide port, on which the packets of different flows collide.

ECMP takes a flow's packets through the links in turn, in an order of the flow's own. Whole rounds
load all links alike. What is left over lands on some links only, and waits there for other flows'
leftovers, however idle the rest are.
"""

from array import array

from maiaray.emulator.fabric.network import Port
from maiaray.emulator.fabric.packets import FIRST_LINK, Packet
from maiaray.emulator.fabric.plan import FabricPlan
from maiaray.emulator.sim.random_hash import scramble

_ALIKE_FLOWS = 7
"""So many flows of a busy period draw the same orders at every port. That keeps the chips of a
tensor-parallel group alike, for fast-forward, and gives up only that one of them has worse luck."""
_FIRST_LINK, _RANK_BITS, _DRAW_BITS = FIRST_LINK, 17, 32
_DRAW_MASK = (1 << _DRAW_BITS) - 1


class ParallelLinks:
    def __init__(self, port: Port, plan: FabricPlan) -> None:
        self.port = port
        self.planes = plan.wiring.planes
        self.links_per_plane = port.width // self.planes
        self.nic_links_per_plane = plan.system.rack.links_per_plane
        self.stream = plan.collision_stream(port.cable)
        self.busy_until_ps = 0
        """When the last link is free. That ends a busy period, and the fields below with it."""
        self.only_flow = -1
        """The busy period's flow, or -1 once it has had several."""
        self.even_ps = 0
        """When the links are free of that flow's whole rounds."""
        self.spare = self.spare_last_ps = self.spare_entropy = 0
        """Its other packets, which are given links only if a second flow comes."""
        self.turns: dict[int, int] = {}
        """For each of several flows, its draw, and above that its place in its round."""
        self.free_ps = array("q", bytes(8 * port.width))

    def book(self, packet: Packet, last_ps: int) -> int:
        """When a train has left its links, or 0 if it meets no other flow.

        Its last packet takes `last_ps`. A link need not wait for the wide port's queue, so the time
        counts from the train's arrival.
        """
        port, arrival_ps = self.port, packet.arrival_ps
        flow = (packet.source << _RANK_BITS) | packet.target
        rounds = (packet.count - (last_ps < port.packet_ps)) // port.width
        rest = packet.count - rounds * port.width
        if arrival_ps >= self.busy_until_ps:
            self.only_flow, self.even_ps, self.spare = flow, arrival_ps, 0
        if flow == self.only_flow:
            if self.spare:
                spare_ps = (self.spare - 1) * port.packet_ps + self.spare_last_ps
                self.even_ps += spare_ps // port.width
            self.even_ps = max(self.even_ps, arrival_ps) + rounds * port.packet_ps
            self.spare, self.spare_last_ps, self.spare_entropy = rest, last_ps, packet.entropy
            self.busy_until_ps = self.even_ps + (port.packet_ps if rest > 1 else rest * last_ps)
            return 0
        if self.only_flow >= 0:
            self._separate_links()
        end_ps = self._book_rounds(arrival_ps, rounds * port.packet_ps) if rounds else 0
        if rest:
            end_ps = max(end_ps, self._book_rest(flow, packet.entropy, rest, arrival_ps, last_ps))
        self.busy_until_ps = max(self.busy_until_ps, end_ps)
        return end_ps

    def _separate_links(self) -> None:
        self.turns.clear()
        for link in range(self.port.width):
            self.free_ps[link] = self.even_ps
        if self.spare:
            self._book_rest(
                self.only_flow, self.spare_entropy, self.spare, self.even_ps, self.spare_last_ps
            )
        self.only_flow = -1

    def _book_rounds(self, arrival_ps: int, took_ps: int) -> int:
        for link in range(self.port.width):
            self.free_ps[link] = max(self.free_ps[link], arrival_ps) + took_ps
        return max(self.busy_until_ps, arrival_ps) + took_ps

    def _book_rest(self, flow: int, entropy: int, count: int, arrival_ps: int, last_ps: int) -> int:
        """Each plane's switch hashes a flow to a first link, from which it goes on in order."""
        planes, links = self.planes, self.links_per_plane
        turn = self.turns.get(flow, -1)
        if turn < 0:
            flows = len(self.turns)
            draw = scramble(0 if flows < _ALIKE_FLOWS else self.stream, flows) & _DRAW_MASK
            place = draw % planes
        else:
            place, draw = turn >> _DRAW_BITS, turn & _DRAW_MASK
        self.turns[flow] = ((place + count) % self.port.width << _DRAW_BITS) | draw
        # A busy NIC gives a flow the planes in turn. An idle one fills each plane's links first.
        run = self.nic_links_per_plane if entropy >= _FIRST_LINK else 1
        start = entropy - _FIRST_LINK if entropy >= _FIRST_LINK else place % planes
        end, end_ps = start + count, 0
        for number in range(start // run, min((end - 1) // run + 1, start // run + planes)):
            plane = number % planes
            first = number * run
            taken = (place + planes - 1 - plane) // planes
            if entropy >= _FIRST_LINK:
                taken = max(start - first, 0)
            link = (taken + scramble(draw, plane)) % links
            while first < end:
                for each in range(max(first, start), min(first + run, end)):
                    at = plane * links + link
                    took_ps = last_ps if each == end - 1 else self.port.packet_ps
                    free_ps = max(self.free_ps[at], arrival_ps) + took_ps
                    self.free_ps[at] = free_ps
                    end_ps = max(end_ps, free_ps)
                    link = link + 1 if link + 1 < links else 0
                first += planes * run
        return end_ps
