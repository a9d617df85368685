"""A kernel as written: a tree of loops and instructions, before waits are inferred."""

import itertools
from dataclasses import dataclass, field
from typing import NamedTuple

from maiaray.emulator.isa.expr import Int, Variable
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import Instruction, Queue, Signal, Wait


@dataclass(eq=False)
class Storage:
    """A buffer or a ring: `depth` slots in every unit of a level."""

    number: int
    name: str
    level: Level
    depth: int
    slot_bytes: int
    manual: bool
    blocks: list["SlotBlock"] = field(default_factory=list)
    watchers: set[Level] = field(default_factory=set)
    """Levels that must know a block's slot only to watch it, or for a `manual()` window."""


@dataclass(eq=False)
class SlotBlock:
    """One use of a slot: what a `ring.next()` gives, or the whole life of a plain buffer."""

    storage: Storage
    slot: Int
    register: int | None
    """Holds `slot`, in a ring of several."""
    home: "Loop"
    taken: "Take | None" = None


class Use(NamedTuple):
    instruction: int
    """Tells the kernel's instructions apart."""
    queue: Queue
    reads: bool
    writes: bool
    scope: Level
    """The smallest unit that holds both the queue and the memory that it touches."""

    def joined(self, other: "Use") -> "Use":
        """With another use of the block by the same instruction."""
        reads, writes = self.reads or other.reads, self.writes or other.writes
        return self._replace(reads=reads, writes=writes, scope=min(self.scope, other.scope))


@dataclass(eq=False, kw_only=True, slots=True)
class Statement:
    source: int
    label: int
    occurrence: Int
    uses: dict[SlotBlock, list[Use]] = field(default_factory=dict)
    waits: list[tuple[Queue, Wait]] = field(default_factory=list)
    signals: list[tuple[Queue, Signal]] = field(default_factory=list)
    afterwards: list[tuple[Level, Int, Int]] = field(default_factory=list)
    """Register writes that follow: the control processors' level, the register, the value."""


@dataclass(eq=False, kw_only=True, slots=True)
class Issue(Statement):
    instruction: Instruction


@dataclass(eq=False, kw_only=True, slots=True)
class Take(Statement):
    """A `ring.next()`."""

    storage: Storage


@dataclass(eq=False, kw_only=True, slots=True)
class Loop(Statement):
    count: Int
    register: int
    depth: int
    level: Level
    """The coarsest level whose units know this count and those of all the loops around it."""
    body: list[Statement] = field(default_factory=list)
    variables: frozenset[Variable] = frozenset()
    open: bool = True
    serial: int = field(default_factory=itertools.count(1).__next__)
    """The serial of a kernel's outermost loop marks the run-time integers that the kernel owns."""
