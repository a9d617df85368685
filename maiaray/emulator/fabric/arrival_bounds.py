"""Lower bounds on when awaited packets can arrive, from what other partitions have reported."""

from array import array
from collections.abc import Sequence

from maiaray.emulator.sim.events import NEVER_PS

_NEVER_PS = NEVER_PS


class ArrivalBounds:
    def __init__(
        self, owners: Sequence[int], own: int, link_latency_ps: int, startup_ps: int
    ) -> None:
        self.owners = array("q", owners)
        """Each chip's partition."""
        self.own = own
        self.link_latency_ps = link_latency_ps
        self.startup_ps = startup_ps
        partitions = max(owners) + 1
        self.active_ps = array("q", bytes(8 * partitions))
        self.send_ps = array("q", bytes(8 * partitions))
        self.receive_ps = array("q", bytes(8 * partitions))
        self.open_sends: dict[tuple[int, int, int], int] = {}
        """When each started send, by (source, target, message), could next emit."""

    def learn(self, partition: int, active_ps: int, send_ps: int, receive_ps: int) -> None:
        """How soon a partition could do anything, start a send, and start a receive."""
        self.active_ps[partition] = active_ps
        self.send_ps[partition] = max(active_ps, send_ps)
        self.receive_ps[partition] = max(active_ps, receive_ps)

    def is_remote(self, chip: int) -> bool:
        return self.owners[chip] != self.own

    def address_ps(self, peer: int) -> int:
        return self._after(peer, self.receive_ps[self.owners[peer]] + self.startup_ps)

    def data_ps(self, peer: int, chip: int, message: int, addressed_ps: int) -> int:
        emits_ps = self.open_sends.get((peer, chip, message), -1)
        if emits_ps < 0:
            emits_ps = self.send_ps[self.owners[peer]] + self.startup_ps
        return self._after(peer, max(emits_ps, addressed_ps))

    def acknowledgement_ps(self, peer: int, delivered_ps: int) -> int:
        return self._after(peer, delivered_ps)

    def _after(self, peer: int, leaves_ps: int) -> int:
        leaves_ps = max(leaves_ps, self.active_ps[self.owners[peer]])
        return min(leaves_ps + self.link_latency_ps, _NEVER_PS)
