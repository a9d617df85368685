"""A workload that is replayed: for each of its ranks, nodes that wait for each other."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import NamedTuple

from maiaray.emulator.isa.program import Program


class Kind(IntEnum):
    MARKER = 0
    """Takes no time."""
    HOST = 1
    """Holds the host for its duration."""
    RECORDED = 2
    """Holds the chip's compute stream for its duration."""
    COMPUTE = 3
    LOAD = 4
    STORE = 5
    COLLECTIVE = 6
    SEND = 7
    RECEIVE = 8


class GraphNode(NamedTuple):
    kind: Kind
    name: str
    label: int
    """What finds it in its file: an id or a line."""
    counter: int = 0
    threshold: int = 0
    """It is ready once that counter of its rank has reached this."""
    gives: tuple[tuple[int, int], ...] = ()
    """The ranks and counters to which its end adds 1."""
    start_ps: int = 0
    """It starts no earlier."""
    duration_ps: int = 0
    size_bytes: int = 0
    flops: int = 0
    meeting: int = -1
    """Shared by a message's two ends, and by the members of a collective."""
    peer: int = 0
    channel: int = 0
    """Of a message, among those from one rank to another; of a collective, its group."""
    priority: int = 0


class Invocation(NamedTuple):
    program: Program
    arguments: Mapping[str, int]


@dataclass(frozen=True)
class ReplayGraph:
    nodes: Mapping[int, Sequence[GraphNode]]
    """By rank. Of those that are ready for one stream, the first goes first."""
    groups: Sequence[Sequence[int]]
    calls: Mapping[tuple[int, ...], Invocation]
    """By `call_key`."""
    channels: int
    """One for each group, then as many as any two ranks have messages."""
    ranks: Mapping[int, int] = field(default_factory=dict)
    """The run's rank for each of its own."""

    def share(self, owners: Sequence[int], partition: int) -> "ReplayGraph":
        own = (rank for rank in self.nodes if owners[self.ranks[rank]] == partition)
        return replace(self, nodes={rank: self.nodes[rank] for rank in own})


def call_key(node: GraphNode) -> tuple[int, ...]:
    """Equal for nodes that run the same program with the same arguments."""
    return node.kind, node.meeting, node.size_bytes, node.flops
