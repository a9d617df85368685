"""Which ports lead to a chip while links are down.

Routes learn of a failure or a repair `fabric.reroute` after it. What is down from the start is
known from the start.
"""

from bisect import bisect_right
from collections.abc import Sequence
from functools import cache

from maiaray.emulator.fabric.faults import Fault
from maiaray.emulator.fabric.plan import FabricPlan, cable_ends


class FailoverRoutes:
    def __init__(self, plan: FabricPlan) -> None:
        self._plan = plan
        late_ps = plan.system.fabric.reroute_ps
        known = [
            (fault.start_ps and fault.start_ps + late_ps, fault.end_ps + late_ps, fault)
            for fault in plan.faults
            if fault.down
        ]
        self._changes_ps = sorted({0, *(time_ps for each in known for time_ps in each[:2])})
        self._views = [
            _View(plan, [fault for start_ps, end_ps, fault in known if start_ps <= at_ps < end_ps])
            for at_ps in self._changes_ps
        ]

    def open_cables(self, now_ps: int, node: int, chip: int, switched: bool) -> list[int]:
        """The ports of `node` by which a packet would reach `chip`, as far as is known."""
        return self._views[bisect_right(self._changes_ps, now_ps) - 1].leading(node, chip, switched)


class _View:
    def __init__(self, plan: FabricPlan, down: Sequence[Fault]) -> None:
        self._plan = plan
        self._down = down
        self.leading, self._cables = cache(self._find_leading), cache(self._find_cables)

    def _find_leading(self, node: int, chip: int, switched: bool) -> list[int]:
        return [
            cable
            for other in (self._next_nodes(node, chip) if switched else [chip])
            if other == chip or self.leading(other, chip, True)
            for cable in self._cables(node, other)
        ]

    def _next_nodes(self, node: int, chip: int) -> Sequence[int]:
        wiring = self._plan.wiring
        if wiring.tier(node) == 1:
            return [wiring.leaf(wiring.rack_of(chip), wiring.plane_of(node))]
        if wiring.tier(node) == 0 and wiring.rack_of(node) == wiring.rack_of(chip):
            return [chip]
        return self._plan.above(node)

    def _find_cables(self, node: int, other: int) -> list[int]:
        return [
            cable
            for cable in self._plan.cables(node, [other])
            if not any(fault.affects(*cable_ends(cable)) for fault in self._down)
        ]
