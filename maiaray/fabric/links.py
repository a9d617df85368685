"""The direct links from one chip to another of its tray."""

from maiaray.sim.bandwidth import Resource
from maiaray.systems.schema import System


class Bundle:
    """Parallel links, one way. A packet takes whichever is free first."""

    def __init__(self, system: System, source: int, target: int) -> None:
        chips = system.tray.chips
        width = system.tray.links[source % chips][target % chips]
        self.links: list[Resource] = [
            Resource(f"link {source}:{target}.{index}", system.fabric.link_bandwidth_bytes_per_s)
            for index in range(width if source // chips == target // chips else 0)
        ]
        self.header_bytes = system.fabric.header_bytes
        self.flight_ps = flight_ps(system)

    def freest(self) -> Resource:
        best = self.links[0]
        for link in self.links:
            if link.free_ps < best.free_ps:
                best = link
        return best

    def carry_data(self, ready_ps: int, payload_bytes: int) -> int:
        """When a data packet arrives."""
        return self.freest().book(ready_ps, self.header_bytes + payload_bytes) + self.flight_ps

    def carry_control(self, now_ps: int, ready_ps: int) -> int:
        """When an address or acknowledgement arrives.

        It goes ahead of queued data, which it delays by its own length. The wait for a packet
        that is already on the wire is not modelled.
        """
        link = self.freest()
        link.book(now_ps, self.header_bytes)
        return ready_ps + link.carry_ps(self.header_bytes) + self.flight_ps


def flight_ps(system: System) -> int:
    """The least time in which anything passes from one chip to another."""
    return 2 * system.nic.latency_ps + system.tray.cable_latency_ps
