"""Descriptions of shared resources, and of the ways that transfers take over them."""

from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True, eq=False)
class ResourceSpec:
    """A port, network or memory that carries one burst at a time, in order of booking."""

    name: str
    bytes_per_s: int
    kind: str = ""
    """The name under which resources of this type are reported together."""
    place: int = 0
    """The unit in whose clock domain it lies."""
    outer: bool = False
    """It is HBM, a way to it, or the host link."""


class Leg(NamedTuple):
    """A resource on a path. It carries `parts / whole` of the path's bytes."""

    spec: ResourceSpec
    parts: int = 1
    whole: int = 1
    reshaped: bool = False
    """Whether it is on the far side of a reshaper, where the data has its converted size."""


class Path:
    """Its legs form a pipeline, paced by the slowest."""

    def __init__(
        self, legs: list[Leg], latency_ps: int, outer_latency_ps: int = 0, to_host: bool = False
    ) -> None:
        self.legs = sorted(legs, key=lambda leg: (not leg.reshaped, leg.parts != leg.whole))
        """Among equally slow legs, the first is reported as the bottleneck."""
        self.latency_ps = latency_ps
        self.outer_latency_ps = outer_latency_ps
        self.to_host = to_host
        self.slowest_bytes_per_s = min(
            -(-leg.spec.bytes_per_s * leg.whole // leg.parts) for leg in legs if not leg.reshaped
        )
