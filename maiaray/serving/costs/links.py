"""Which links a transfer between two data-parallel ranks loads, and how much."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from maiaray.emulator.fabric.faults import Fault
from maiaray.serving.workload.requests import NS_PER_S
from maiaray.systems import System
from maiaray.systems.wiring import Wiring


class Links:
    """All parallel links and planes between two places count as one, as for packet trains."""

    def __init__(self, fabric: System, faults: Sequence[Fault]) -> None:
        self._wiring, self._fabric = Wiring(fabric), fabric.fabric
        self._down = [each for each in faults if each.down]
        self._rates: dict[tuple[range, range], int] = {}

    def ns_per_byte(self, shares: Mapping[tuple[int, int], float]) -> dict[int, float]:
        """`shares` has the part of the transfer that goes from each chip to each other."""
        fabric, loads = self._fabric, defaultdict[int, float](float)
        framed = 1 + fabric.header_bytes / fabric.payload_bytes
        for (source, target), share in shares.items():
            chips = range(source, source + 1), range(target, target + 1)
            hops = list(pairwise([chips[0], *self._switches(source, target), chips[1]]))
            # A long message takes the direct links and the switches together.
            direct, switched = self._rate(*chips), min(self._rate(*hop) for hop in hops)
            for hop in hops * bool(switched):
                own = share * switched / (direct + switched)
                loads[self._number(*hop)] += own * framed * NS_PER_S / self._rate(*hop)
            if direct:
                loads[self._number(*chips)] += share * framed * NS_PER_S / (direct + switched)
        return dict(loads)

    def _number(self, sources: range, targets: range) -> int:
        return sources[0] * self._wiring.nodes + targets[0]

    def _switches(self, source: int, target: int) -> list[range]:
        wiring = self._wiring
        near, far = (wiring.nodes_named(f"rack{wiring.rack_of(each)}") for each in (source, target))
        return [near] if near == far else [near, wiring.nodes_named("spines"), far]

    def _rate(self, sources: range, targets: range) -> int:
        if (sources, targets) not in self._rates:
            wiring = self._wiring
            alive = sum(
                not any(fault.affects(a, b, link) for fault in self._down)
                for a in sources
                for b in targets
                for link in range(wiring.links(a, b))
            )
            direct = max(sources[0], targets[0]) < wiring.chips
            each = (
                self._fabric.link_bandwidth_bytes_per_s
                if direct
                else wiring.switched_link_bytes_per_s
            )
            self._rates[sources, targets] = alive * each
        return self._rates[sources, targets]
