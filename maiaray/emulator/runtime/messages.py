"""What the driver tells a partition, and what it hears back."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Protocol, runtime_checkable

from maiaray.emulator.checks.stalls import Stall
from maiaray.emulator.chip.usage import Usage
from maiaray.emulator.chip.value_probes import Snapshot
from maiaray.emulator.fabric.congestion_api import Scheme
from maiaray.emulator.fabric.faults import Fault
from maiaray.emulator.fabric.plan import FabricPlan
from maiaray.emulator.isa.program import Program
from maiaray.emulator.runtime.replay_graph import ReplayGraph
from maiaray.emulator.runtime.work_limits import Effort
from maiaray.emulator.trace.words import Detail, RecordChunk
from maiaray.numerics.formats import Array
from maiaray.systems.schema import System


class HostWrite(NamedTuple):
    buffer: str
    offset_bytes: int
    content: Array


Loader = Callable[[int], Iterable[HostWrite]]
"""What the host writes into a chip's HBM before a launch. It is called in that chip's process."""


@runtime_checkable
class FileLoader(Protocol):
    """A loader that reads the driver's files, into persistent buffers that no program changes.

    On a cluster the driver calls it, and sends the writes. A pod keeps them from run to run.
    """

    def __call__(self, rank: int) -> Iterable[HostWrite]: ...

    def identity(self, rank: int) -> str:
        """Equal only if the writes are."""


@dataclass(frozen=True)
class Setup:
    system: System
    owners: tuple[int, ...]
    """Each chip's partition."""
    values: bool
    detail: Detail
    seed: int = 0
    checked: bool = False
    """The checks want the record of every instruction, whatever the trace keeps."""
    stops_at_nan: bool = False
    chips: tuple[int, ...] = ()
    """Their numbers in the pod, by rank. By default the first ones."""
    faults: tuple[Fault, ...] = ()
    kinds: tuple[System, ...] = ()
    """By rank, where not all chips are those of `system`. They share its fabric."""
    scheme: Scheme | None = None
    """A user's transport."""
    graph: ReplayGraph | None = None
    """A workload that the run replays."""
    background: ReplayGraph | None = None
    """One that goes on beside the run, and need not end."""
    fast_forward: bool = True

    @property
    def may_skip(self) -> bool:
        """Values, a replay's order, a user's transport and other partitions are state unseen."""
        unseen = self.values or self.stops_at_nan or self.graph or self.background or self.scheme
        return self.fast_forward and not (unseen or any(self.owners))

    def plan(self) -> FabricPlan:
        chips = self.chips or range(len(self.owners))
        channels = sum(each.channels for each in (self.graph, self.background) if each)
        return FabricPlan(self.system, chips, self.faults, self.kinds, channels)

    def share(self, partition: int) -> "Setup":
        """Without the nodes that other partitions play."""
        graph, background = (
            each and each.share(self.owners, partition) for each in (self.graph, self.background)
        )
        return replace(self, graph=graph, background=background)


@dataclass(frozen=True)
class LaunchRequest:
    new_programs: Mapping[int, Program]
    """By number. A partition is sent each program once."""
    programs: tuple[int, ...]
    """Each chip's program number. Any further chips only replay a workload."""
    arguments: Mapping[str, int]
    loaders: tuple[Loader, ...]
    reads: tuple[str, ...]
    start_ps: int
    dropped_programs: tuple[int, ...] = ()
    """The numbers of those that a partition is to forget."""


@dataclass(frozen=True)
class Ending:
    """A partition's account of a finished launch. Its digest and counts cover the run so far."""

    end_ps: int
    digest: int
    rounds: int
    network_bytes: int
    data_packets: int
    retransmits: int
    ports: bytes
    unreached: tuple[tuple[int, int], ...]
    """Pairs of chips of which the first has given up on the second."""
    stopped: tuple[int, ...]
    instructions: int
    skipped: int
    """Those of the instructions that were fast-forwarded."""
    stalls: tuple[Stall, ...]
    contents: Mapping[tuple[int, str], bytes]
    snapshots: tuple[Snapshot, ...]
    usages: Mapping[int, Usage]
    background_bytes: int
    unplayed: int
    """Nodes of the run's own replayed workload that have not ended."""
    reached_ps: int
    """The time up to which the background workload has been emulated."""


@dataclass(frozen=True)
class Reply:
    chunk: RecordChunk
    ending: Ending | None
    """None if the partition only stopped to hand over trace records, or to show progress."""
    now_ps: int = 0
    efforts: Mapping[int, Effort] = field(default_factory=dict)
    """By partition: what its audits have shown this launch to be sure to take."""
