"""Descriptions of shared resources, and of the ways that transfers take over them."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class Carrier:
    """A port, network or memory that carries one burst at a time, in order of booking."""

    name: str
    bytes_per_s: int
    kind: str = ""
    """What carriers of its sort are called together."""
    place: int = 0
    """The unit in whose clock domain it lies."""
    outer: bool = False
    """It is HBM, a way to it, or the host link."""


class Leg(NamedTuple):
    """A carrier on a path, which takes `parts` in `whole` of the path's bytes."""

    carrier: Carrier
    parts: int = 1
    whole: int = 1
    reshaped: bool = False
    """A path's one leg beyond a reshaper, where its elements may be more bytes or fewer."""


class Path:
    """Its legs form a pipeline, paced by the slowest."""

    def __init__(
        self, legs: list[Leg], latency_ps: int, outer_latency_ps: int = 0, to_host: bool = False
    ) -> None:
        self.legs = sorted(legs, key=lambda leg: (not leg.reshaped, leg.parts != leg.whole))
        """Of those that are equally slow, the first is said to have held a burst up."""
        self.latency_ps = latency_ps
        self.outer_latency_ps = outer_latency_ps
        self.to_host = to_host
        self.slowest_bytes_per_s = min(
            -(-leg.carrier.bytes_per_s * leg.whole // leg.parts) for leg in legs if not leg.reshaped
        )
