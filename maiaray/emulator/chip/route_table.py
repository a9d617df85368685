"""One chip's resources and routes, laid out as its interconnect says."""

import cython

from maiaray.emulator.chip.interconnect import Interconnect
from maiaray.emulator.sim.bandwidth import Bandwidth
from maiaray.emulator.sim.events import EventQueue

if not cython.compiled:
    from maiaray.emulator.sim.resource_structs import Route


class RouteTable(Bandwidth):
    def __init__(self, interconnect: Interconnect, events: EventQueue) -> None:
        Bandwidth.__init__(self, events)
        self.interconnect = interconnect
        self.stacks_apart = False
        """Until a buffer lies in only some of HBM's stacks, the first stands for all."""
        self._routes: dict[int, int] = {}
        """Addresses."""

    def separate_stacks(self) -> None:
        if self.stacks_apart:
            return
        self.stacks_apart = True
        self._routes.clear()
        first = self.resource(self.interconnect.stacks[0])
        for spec in self.interconnect.stacks:
            stack = self.resource(spec)
            stack.free_ps, stack.carried_bytes = first.free_ps, first.carried_bytes

    def route(self, mover: int, lane: int, source: int, target: int) -> Route:
        """The route of a move by DMA engine `lane` of unit `mover`, or by a NIC (`lane` -1)."""
        key = (((mover << 12 | (lane + 1)) << 17 | source & 0x1FFFF) << 17) | target & 0x1FFFF
        address = self._routes.get(key)
        if address is None:
            path = self.interconnect.path(mover, lane, source, target, self.stacks_apart)
            address = self._routes[key] = cython.cast(cython.size_t, self.lay(path))
        route: Route = cython.cast(Route, cython.cast(cython.size_t, address))
        return route
