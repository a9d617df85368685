"""The nodes of a pod, their names, and the links between them.

Nodes are numbered: chips, then tier-0 switches rack by rack, then tier-1 switches plane by plane.
"""

import re
from collections.abc import Iterable
from numbers import Integral

from maiaray.errors import InputError, quote
from maiaray.systems.schema import System

_NAME = re.compile(r"(chip|rack|spine|)([0-9]{1,9})(?:-plane([0-9]{1,9}))?")


class Wiring:
    def __init__(self, system: System) -> None:
        self._system = system
        self.tray_chips = system.tray.chips
        self.rack_chips = self.tray_chips * system.rack.trays
        self.chips = self.rack_chips * system.pod.racks
        self.planes = system.rack.planes
        self.switched_link_bytes_per_s = (
            system.fabric.link_bandwidth_bytes_per_s // system.rack.links_per_nic
        )
        self._spines = system.pod.spines if system.pod.racks > 1 else 0
        self._first_spine = self.chips + system.pod.racks * self.planes
        self.nodes = self._first_spine + self._spines * self.planes

    def choose(self, chips: int | Iterable[int]) -> tuple[int, ...]:
        """A job's chips by rank, from their count or their numbers."""
        has = f"{self._system.name} has chips 0 to {self.chips - 1}"
        if not isinstance(chips, Iterable):
            if not isinstance(chips, Integral) or not 1 <= int(chips) <= self.chips:
                raise InputError(f"{has}, so a job takes 1 to {self.chips} chips, not {chips!r}.")
            return tuple(range(chips))
        chosen: dict[int, None] = {}
        for chip in chips:
            if not isinstance(chip, Integral) or not 0 <= chip < self.chips:
                raise InputError(f"{has}, and no chip {chip!r}.")
            if chip in chosen:
                raise InputError(f"chip {chip} is chosen twice.")
            chosen[int(chip)] = None
        if not chosen:
            raise InputError("a job needs at least one chip.")
        return tuple(chosen)

    def tier(self, node: int) -> int:
        """-1 for a chip."""
        return (node >= self.chips) + (node >= self._first_spine) - 1

    def rack_of(self, node: int) -> int:
        """Of a chip or a tier-0 switch."""
        return node // self.rack_chips if node < self.chips else (node - self.chips) // self.planes

    def plane_of(self, switch: int) -> int:
        if switch < self._first_spine:
            return (switch - self.chips) % self.planes
        return (switch - self._first_spine) // self._spines

    def leaf(self, rack: int, plane: int) -> int:
        """A rack's tier-0 switch."""
        return self.chips + rack * self.planes + plane

    def spines(self, plane: int) -> range:
        """A plane's tier-1 switches."""
        first = self._first_spine + plane * self._spines
        return range(first, first + self._spines)

    def links(self, a: int, b: int) -> int:
        """How many links join two nodes."""
        system, size = self._system, self.tray_chips
        a, b = min(a, b), max(a, b)
        match self.tier(a), self.tier(b):
            case -1, -1 if a // size == b // size:
                return system.tray.links[a % size][b % size]
            case -1, 0 if self.rack_of(a) == self.rack_of(b):
                return system.rack.links_per_plane
            case 0, 1 if self.plane_of(a) == self.plane_of(b):
                return system.rack.uplinks // self._spines
        return 0

    def name(self, node: int) -> str:
        if node < self.chips:
            return str(node)
        plane = self.plane_of(node)
        if node < self._first_spine:
            return f"rack{self.rack_of(node)}-plane{plane}"
        return f"spine{node - self.spines(plane)[0]}-plane{plane}"

    def nodes_named(self, name: str) -> range:
        """One node; or all tier-0 switches of `rackN`; or all of tier 1, the `spines`."""
        if name == "spines" and self._spines:
            return range(self._first_spine, self.nodes)
        if found := _NAME.fullmatch(name):
            kind, number, plane = found[1], int(found[2]), int(found[3] or 0)
            if kind in ("", "chip") and not found[3] and number < self.chips:
                return range(number, number + 1)
            if kind == "rack" and number < self._system.pod.racks and plane < self.planes:
                first = self.leaf(number, plane)
                return range(first, first + (1 if found[3] else self.planes))
            if kind == "spine" and found[3] and number < self._spines and plane < self.planes:
                return self.spines(plane)[number : number + 1]
        raise InputError(f"nothing is called {quote(name)}. {self.naming()}")

    def naming(self) -> str:
        """A sentence that gives the first and last name of each sort."""
        sorts = {
            "Chips": range(self.chips),
            "tier-0 switches": range(self.chips, self._first_spine),
            "tier-1 switches": range(self._first_spine, self.nodes),
        }
        spans = [
            f"{sort} are {self.name(nodes[0])} to {self.name(nodes[-1])}"
            for sort, nodes in sorts.items()
            if nodes
        ]
        return "; ".join(spans) + "."
