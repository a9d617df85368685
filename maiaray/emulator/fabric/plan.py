"""The part of the pod that a job uses, and how finely it is emulated.

Where nothing can be lost, packets travel in trains, and a train spreads over all the paths that
its packets could take. Parallel links are then one wide port, a rack's tier-0 switches one
node, and tier 1 another. Otherwise every packet, link and switch is by itself.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import combinations
from typing import NamedTuple

from maiaray.emulator.chip.slowdown import Slowdown
from maiaray.emulator.fabric.faults import CERTAIN, Fault
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.emulator.sim.node_queues import Layout
from maiaray.systems.schema import System
from maiaray.systems.units import PS_PER_S
from maiaray.systems.wiring import Wiring

_LINK_BITS, _NODE_BITS = 10, 17
_MOST_LINKS_THERE_AND_BACK = 8
_MOST_CHIPS_ALIKE, _FEW_LINKS = 16, 8


class Line(NamedTuple):
    """One way along a link, or along `width` parallel ones."""

    width: int
    link_bytes_per_s: int
    link_latency_ps: int


class FabricPlan:
    def __init__(
        self,
        system: System,
        chips: Sequence[int],
        faults: Sequence[Fault] = (),
        kinds: Sequence[System] = (),
        replay_channels: int = 0,
    ) -> None:
        self.system = system
        self.kinds = tuple(kinds) or (system,) * len(chips)
        """What each rank's chip is like inside."""
        self.channels = system.nic.channels + replay_channels
        """Those after the NIC's own keep the messages of replayed workloads apart."""
        self.wiring = wiring = Wiring(system)
        self.chips = tuple(chips)
        """By rank."""
        self.faults = tuple(faults)
        self.racks = sorted({wiring.rack_of(chip) for chip in chips})
        nic_ps, switch_ps = system.nic.latency_ps, system.switch.latency_ps
        self.direct_ps = 2 * nic_ps + system.tray.cable_latency_ps
        # Half of a switch's latency counts to each link, so that none is much the shortest.
        self.rack_ps = nic_ps + system.rack.cable_latency_ps + (switch_ps + 1) // 2
        self.pod_ps = system.pod.cable_latency_ps + switch_ps
        self.link_latency_ps = min(self.direct_ps, self.rack_ps, self.pod_ps)
        """The least time in which anything passes from one node to another."""
        round_trip_ps = 2 * (self.direct_ps + system.hbm.latency_ps)
        nics_bytes_per_s = system.nic.count * system.fabric.link_bandwidth_bytes_per_s
        on_wires_bytes = 2 * system.nic.count * system.fabric.payload_bytes
        self.direct_window_bytes = 2 * (
            nics_bytes_per_s * round_trip_ps // PS_PER_S + on_wires_bytes
        )
        """More than direct links ever have in flight."""
        self.lossy = any(fault.on_links for fault in faults) or not self._pauses_in_time()
        self.train_packets = 1 if self.lossy else system.fabric.train_packets
        self.grouped = self.train_packets > 1
        self.leaves_tray = len({chip // wiring.tray_chips for chip in chips}) > 1
        self.planes = 1 if self.grouped else wiring.planes
        is_narrow = wiring.planes * system.rack.links_per_plane <= _FEW_LINKS
        is_small = len(self.racks) == 1 and len(chips) <= _MOST_CHIPS_ALIKE
        self.trains_collide = self.grouped and not (is_narrow and is_small)
        """Few flows on few links lose at most 7% to collisions, which would keep a tensor-parallel
        group's layers from repeating exactly, and so from being skipped."""

    def switches(self) -> list[int]:
        leaves = [
            self.wiring.leaf(rack, plane) for rack in self.racks for plane in range(self.planes)
        ]
        if len(self.racks) == 1:
            return leaves
        return leaves + [spine for plane in range(self.planes) for spine in self._spines(plane)]

    def owners(self, by_rank: Sequence[int]) -> dict[int, int]:
        """Each node's partition. A rack's switches are with its first chip."""
        wiring, owners = self.wiring, dict(zip(self.chips, by_rank, strict=True))
        by_rack = {wiring.rack_of(chip): owners[chip] for chip in reversed(self.chips)}
        for switch in self.switches():
            on_top = wiring.tier(switch) == 1
            rack = self.racks[switch % len(self.racks)] if on_top else wiring.rack_of(switch)
            owners[switch] = by_rack[rack]
        return owners

    def layout(self, nodes: Iterable[int]) -> tuple[list[int], Layout]:
        """One partition's nodes in the order in which they run, and how they are grouped."""
        wiring = self.wiring
        spines: list[int] = []
        racks: dict[int, tuple[list[int], list[int]]] = defaultdict(lambda: ([], []))
        for node in sorted(nodes):
            tier = wiring.tier(node)
            (spines if tier == 1 else racks[wiring.rack_of(node)][tier + 1]).append(node)
        sizes = [
            (list(Counter(chip // wiring.tray_chips for chip in chips).values()), len(leaves))
            for chips, leaves in racks.values()
        ]
        ordered = [node for chips, leaves in racks.values() for node in chips + leaves] + spines
        return ordered, Layout(sizes, len(spines), self.direct_ps, self.rack_ps, self.pod_ps)

    def crossing_ps(self, by_rank: Sequence[int]) -> tuple[int, int]:
        """The least latency of a link between partitions, and from there on to a chip."""

        def splits(size: int) -> bool:
            shares = {
                (chip // size, owner) for chip, owner in zip(self.chips, by_rank, strict=True)
            }
            return len(shares) > len({group for group, _ in shares})

        if not splits(self.wiring.rack_chips):
            return self.pod_ps, self.rack_ps
        if not splits(self.wiring.tray_chips):
            return min(self.rack_ps, self.pod_ps), 0
        return self.link_latency_ps, 0

    def cables(self, node: int, others: Sequence[int]) -> list[int]:
        """The keys of a node's ports to each of `others`."""
        return [
            cable_key(node, other, link)
            for other in others
            for link in range(min(self.wiring.links(node, other), 1 if self.grouped else 1 << 30))
        ]

    def above(self, node: int) -> Sequence[int]:
        wiring = self.wiring
        if wiring.tier(node) < 0:
            return [wiring.leaf(wiring.rack_of(node), plane) for plane in range(self.planes)]
        joins_racks = wiring.tier(node) == 0 and len(self.racks) > 1
        return self._spines(wiring.plane_of(node)) if joins_racks else ()

    def below(self, switch: int) -> Sequence[int]:
        wiring = self.wiring
        if wiring.tier(switch) == 1:
            return [
                wiring.leaf(rack, wiring.plane_of(switch)) for rack in range(self.racks[-1] + 1)
            ]
        first = wiring.rack_of(switch) * wiring.rack_chips
        return range(first, first + wiring.rack_chips)

    def line(self, a: int, b: int) -> Line:
        system, wiring = self.system, self.wiring
        rate = system.fabric.link_bandwidth_bytes_per_s
        if a == b:
            return Line(system.nic.count, rate, system.nic.latency_ps)
        tier = max(wiring.tier(a), wiring.tier(b))
        if tier < 0:
            return Line(wiring.links(a, b) if self.grouped else 1, rate, self.direct_ps)
        links = system.rack.uplinks if tier else system.rack.links_per_plane
        return Line(
            links * wiring.planes if self.grouped else 1,
            wiring.switched_link_bytes_per_s,
            self.pod_ps if tier else self.rack_ps,
        )

    def collision_stream(self, cable: int) -> int:
        """What a wide port draws its flows' links from.

        In a small job, chips that are wired alike draw alike, so fast-forward can still share them.
        """
        chip, wiring = cable_ends(cable)[1], self.wiring
        if len(self.chips) > _MOST_CHIPS_ALIKE or wiring.tier(chip) >= 0:
            return cable
        first = chip - chip % wiring.tray_chips
        return sum(wiring.links(chip, other) > 0 for other in range(first, chip))

    def spill_bytes(self, a: int, b: int) -> int:
        """What the direct links carry in the extra time of a round trip through a switch.

        Only a message with more than this left gains by taking both.
        """
        rate = self.wiring.links(a, b) * self.system.fabric.link_bandwidth_bytes_per_s
        return 2 * rate * max(2 * self.rack_ps - self.direct_ps, 0) // PS_PER_S

    def stays_direct(self, message_bytes: int) -> bool:
        """Whether messages up to this size are sure to cross one direct link, once."""
        if self.lossy or self.leaves_tray:
            return False
        pairs = combinations(self.chips, 2)
        return all(max(message_bytes, 1) <= self.spill_bytes(a, b) for a, b in pairs)

    def longest_silence_ps(self) -> int:
        """The longest time for which temporary faults can delay an answer."""
        ends_ps = [each.end_ps for each in self.faults if each.loss and each.end_ps < NEVER_PS]
        delays_ps = _MOST_LINKS_THERE_AND_BACK * sum(each.delay_ps for each in self.faults)
        return max(ends_ps, default=0) + delays_ps

    def can_be_cut(self) -> bool:
        return any(each.loss == CERTAIN and each.end_ps == NEVER_PS for each in self.faults)

    def slowdown(self, rank: int, stops: bool) -> Slowdown | None:
        periods = [
            (fault.start_ps, fault.end_ps, 0 if fault.down else fault.pace_ppm)
            for fault in self.faults
            if fault.chip == self.chips[rank] and (stops or not fault.down)
        ]
        return Slowdown(periods) if periods else None

    def node_name(self, node: int) -> str:
        wiring = self.wiring
        if not self.grouped or wiring.tier(node) < 0:
            return wiring.name(node)
        return "spines" if wiring.tier(node) else f"rack{wiring.rack_of(node)}"

    def link_name(self, cable: int) -> str:
        a, b, link = cable_ends(cable)
        return f"{self.node_name(a)}:{self.node_name(b)}" + f".{link}" * (not self.grouped)

    def _spines(self, plane: int) -> range:
        return self.wiring.spines(plane)[: 1 if self.grouped else None]

    def _pauses_in_time(self) -> bool:
        """Whether a buffer has room for all that comes while its pause travels and takes hold."""
        system = self.system
        late_ps = 2 * max(self.rack_ps + system.hbm.latency_ps, self.pod_ps)
        packet_bytes = system.fabric.payload_bytes + system.fabric.header_bytes
        late_bytes = self.wiring.switched_link_bytes_per_s * late_ps // PS_PER_S + 3 * packet_bytes
        return system.switch.pause_bytes + late_bytes <= system.switch.buffer_bytes


def cable_key(source: int, target: int, link: int) -> int:
    return (((source << _NODE_BITS) | target) << _LINK_BITS) | link


def cable_ends(cable: int) -> tuple[int, int, int]:
    """The nodes that it goes from and to, and which of their parallel links it is."""
    nodes, link = divmod(cable, 1 << _LINK_BITS)
    return *divmod(nodes, 1 << _NODE_BITS), link
