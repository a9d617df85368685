"""Programs: one table of instructions that every chip, cluster and tile reads its part of."""

from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from itertools import accumulate
from typing import NamedTuple

from maiaray.emulator.isa.expr import Int, ceil_div, high, product, same
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.vector import Shape, VectorProgram
from maiaray.errors import ProgramError
from maiaray.numerics.formats import Format

MAX_WAITS = 2
MAX_SIGNALS = 2
MAX_AXES = 4

PLACE_BITS = 16
"""An issued instruction's id is its processor's count of them, then this many bits of its place."""

ANY_PATH, DIRECT_PATH, SWITCHED_PATH = range(3)
"""Which links a send takes while they work."""


class EngineKind(IntEnum):
    CONTROL = 0
    DMA = 1
    TENSOR = 2
    VECTOR = 3
    SEND = 4
    RECEIVE = 5


class Opcode(IntEnum):
    """What an instruction does, with the meaning of its `arguments`."""

    SYNC = 0
    """Only waits and signals, to chain conditions."""
    COPY = 1
    """To every output. Arguments, for the reshaper only: transpose; stochastic; saturate or -1."""
    GATHER = 2
    """Rows of input 0 chosen by input 1. Arguments: the first row's index; fill with zeros."""
    MULTIPLY = 3
    """Arguments: accumulate; the right operand is transposed."""
    VECTOR = 4
    """Arguments: the vector program, then its scalars."""
    SEND = 5
    """Arguments: the peer; the path."""
    RECEIVE = 6
    """Argument: the peer."""
    LOAD = 7
    """A control buffer's element into a register. Arguments: register, depth, least, most."""
    LOOP = 8
    """Arguments: the index register, which the count's register follows; depth; count."""
    END = 9
    SET = 10
    """Arguments: register, value."""
    SCATTER = 11
    """Input 0 into the rows that input 1 chooses. Arguments as for a gather."""
    CONVOLVE = 12
    """Arguments: accumulate; then stride, dilation and leading padding, for rows and columns."""
    PAUSE = 13
    """Holds its queue. Argument: the cycles."""


class Queue(NamedTuple):
    """A queue that every unit of a level has."""

    level: Level
    engine: EngineKind
    lane: int = 0

    @property
    def name(self) -> str:
        names = ("control", "DMA {}", "tensor unit", "vector processor", "send {}", "receive {}")
        return names[self.engine].format(self.lane)


class SourceLine(NamedTuple):
    file: str
    line: int
    called_from: tuple[str, int] | None = None
    """The user's line, if this one is in a shipped kernel."""

    def __str__(self) -> str:
        origin = " (from {}:{})".format(*self.called_from) if self.called_from else ""
        return f"{self.file}:{self.line}{origin}"

    @property
    def own(self) -> tuple[str, int]:
        """The nearest line that the user wrote."""
        return self.called_from or (self.file, self.line)

    def error(self, message: str, kind: str = "invalid", where: str = "") -> ProgramError:
        return ProgramError(
            f"{self}{f' ({where})' if where else ''}: {message}", kind=kind, source=self.own
        )


class Buffer(NamedTuple):
    """Bytes that every unit of a level has. Persistent ones outlive a launch, by name."""

    name: str
    level: Level
    size_bytes: int
    persistent: bool = False
    control: bool = False
    """Holds its values in timing-only runs too."""
    host: bool = False
    """In the host's memory instead of HBM."""
    stacks: range | None = None
    """The HBM stacks that it is interleaved over, if not all."""
    split: bool = False
    """In equal parts, each in one HBM region."""
    source: SourceLine | None = None

    @property
    def memory_name(self) -> str:
        return "host memory" if self.host else self.level.memory_name


class Semaphores(NamedTuple):
    """A run of semaphores that every unit of a level has."""

    name: str
    level: Level
    count_per_unit: int = 1
    initial: int = 0
    inferred: bool = False
    source: SourceLine | None = None

    def name_of(self, offset: int) -> str:
        """`offset` counts through the semaphores of all units."""
        count = self.count_per_unit
        return self.name if count == 1 else f"{self.name}[{offset % count}]"


class RingRegisters(NamedTuple):
    """Where control processors keep track of a ring, or of a buffer as a ring of one slot.

    Its slots are interchangeable, and a ticket is only ever compared with its slot's semaphore.
    """

    depth: int
    cursor: int
    """The slot to take next. This and the two after `slots` are -1 where there is none."""
    slots: tuple[int, ...]
    """One for each block that is taken."""
    semaphores: int
    tickets: int
    """The first of a run: for each slot, the count that its next user waits for."""


class Wait(NamedTuple):
    semaphores: int
    unit: Int
    element: Int
    threshold: Int
    decrement: Int


class Signal(NamedTuple):
    semaphores: int
    unit: Int
    element: Int
    increment: Int
    chip: Int = -1
    """The rank of the chip that has the semaphore, if it is reached over the network."""

    @property
    def leaves_chip(self) -> bool:
        return not same(self.chip, -1)


class Operand(NamedTuple):
    """A strided window on a buffer. The last stride steps over one group of the format."""

    buffer: int
    unit: Int
    offset_bytes: Int
    format: Format
    shape: Shape
    strides_bytes: Shape

    @property
    def row_length(self) -> Int:
        return self.shape[-1]

    @property
    def stored_shape(self) -> Shape:
        return (*self.shape[:-1], ceil_div(self.shape[-1], self.format.group))

    @property
    def size_bytes(self) -> Int:
        return product(self.stored_shape) * self.format.group_bytes

    @property
    def span_bytes(self) -> Int:
        steps = zip(self.stored_shape, self.strides_bytes, strict=True)
        return sum(((length - 1) * stride for length, stride in steps), self.format.group_bytes)


class Watch(NamedTuple):
    """A window whose values are kept when an instruction ends. It takes no modelled time."""

    name: str
    operand: Operand
    most: int


class Requirement(NamedTuple):
    """Something that the builder could not prove, so the control processor checks it."""

    holds: Int
    message: str
    """With a `{}` for each of `values`."""
    values: tuple[Int, ...] = ()
    kind: str = "invalid"


class Instruction(NamedTuple):
    opcode: Opcode
    queue: Queue
    waits: tuple[Wait, ...] = ()
    signals: tuple[Signal, ...] = ()
    inputs: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()
    arguments: tuple[Int, ...] = ()
    requirements: tuple[Requirement, ...] = ()
    label: int = 0
    occurrence: Int = 0
    """Which instance of its label's operation this belongs to, such as the layer."""
    source: int = 0
    priority: int = 0
    watches: tuple[Watch, ...] = ()


class RunParameter(NamedTuple):
    name: str
    register: int
    least: int
    most: int


@dataclass(frozen=True, eq=False)
class Program:
    name: str
    instructions: tuple[Instruction, ...]
    buffers: tuple[Buffer, ...]
    semaphores: tuple[Semaphores, ...]
    vector_programs: tuple[VectorProgram, ...]
    parameters: tuple[RunParameter, ...]
    registers: int
    labels: tuple[str, ...]
    sources: tuple[SourceLine, ...]
    rings: tuple[RingRegisters, ...] = ()

    @cached_property
    def first_operations(self) -> list[int]:
        """Operations are numbered label by label. The last entry is their count."""
        occurrences = [1] * len(self.labels)
        for each in self.instructions:
            occurrences[each.label] = max(occurrences[each.label], high(each.occurrence) + 1)
        return [0, *accumulate(occurrences)]

    @cached_property
    def signals_other_chips(self) -> bool:
        return any(signal.leaves_chip for each in self.instructions for signal in each.signals)

    @cached_property
    def sends(self) -> list[Instruction]:
        return [each for each in self.instructions if each.opcode == Opcode.SEND]
