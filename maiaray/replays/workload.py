"""A workload as it was read, before it meets any system."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from maiaray.emulator.runtime.replay_graph import GraphNode
from maiaray.systems.units import PS_PER_S

MOST_NODES = 2_000_000
"""In all ranks. A flow is two."""
MOST_RANKS = 1 << 16
LATEST_PS = 3600 * PS_PER_S
"""The limit of a start or a duration."""
MOST_BYTES = 10**13
"""The limit for one node."""


class CollectiveSpec(NamedTuple):
    """A collective. Its size is that of each member's input, or of the largest."""

    operation: str
    size_bytes: int
    group: int
    root: int = 0
    """Its place in the group."""
    parts_bytes: tuple[tuple[int, ...], ...] = ()
    """Of an uneven all-to-all, by sender: what it has for each member, or one size for all."""


@dataclass(frozen=True)
class Workload:
    format: str
    path: str
    nodes: Mapping[int, Sequence[GraphNode]]
    """By rank. A higher `priority` goes first, on any scale."""
    place: Callable[[int, GraphNode], str]
    """Where a rank's node is written, for messages."""
    groups: Sequence[Sequence[int]] = ()
    collectives: Sequence[CollectiveSpec] = ()
    """These have the first numbers among the meetings."""
