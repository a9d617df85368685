"""The structs that hold a chip's state as it runs."""

from typing import TypeAlias

from maiaray.emulator.chip.microcode_structs import CodeRow, Formulas, MicroStep, Numbers
from maiaray.emulator.sim.pointers import Pointer
from maiaray.emulator.sim.resource_structs import Route

# An event's argument is one of these plus the address of an entry or, for the first, of a queue.
WAKE: int
FINISH: int
FIRST_SIGNAL: int
SECOND_SIGNAL: int
BURST: int

PREFETCH_RING: int

class QueueEntry(Pointer):
    """An issued instruction. Entries are reused."""

    row: CodeRow
    later: QueueEntry
    issued_ps: int
    wait_semaphore: list[int]
    wait_threshold: list[int]
    wait_decrement: list[int]
    work: int
    identity: int
    route: Route
    unmoved_local_bytes: int
    signal_semaphore: list[int]
    signal_increment: list[int]
    operation: int
    peer: int
    queue: QueueState
    start_ps: int
    due_ps: int
    """A lower bound on its end."""
    unmoved_bytes: int
    released_by: int
    outer_ps: int
    """The time for which HBM or the host link was its route's bottleneck."""
    resumed_by: int
    active: bool
    done: bool
    bound: bool
    """The datapath has its operands."""
    indexed: bool
    """The record of its table waits for its start."""
    path: int
    signals_due: int

class QueueState(Pointer):
    """Instructions start in order and retire in order; moves and messages overlap in between."""

    oldest: QueueEntry
    unstarted: QueueEntry
    newest: QueueEntry
    processor: Processor
    next_waiter: QueueState
    free_ps: int
    last_retired: int
    length: int
    busy: bool
    parked: bool
    """Its next instruction awaits a semaphore, its own issue or `free_ps`."""
    appended: int
    started: int
    upcoming: Entries
    """A ring of its latest entries, indexed by those two counts. Only for prefetching.

    On a chip that defers, it holds the times of the latest retirements instead.
    """
    route: Route
    route_source: int
    route_target: int
    """The route of its last move and that route's ends, cached."""
    index: int
    lane: int
    uncopied: QueueEntry
    """In a lookahead: the real chip's entry that follows `unstarted`, if it has no copy yet."""

class LoopWatch(Pointer):
    """Which of a loop's turns the fast-forward wants to hear of."""

    decoded: int
    """The processor's count when the turn began."""
    weight: int
    """How many instructions it decoded in the turn before."""
    mask: int
    """Only indices without these bits."""
    least: int
    """Only while the turns that remain hold so many instructions."""

class Processor(Pointer):
    """A control processor, which walks its steps ahead of the engines."""

    step: MicroStep
    words: Numbers
    """Its registers, then a zero, then the results of its steps."""
    rows: CodeRow
    queues: QueueState
    time_ps: int
    decoded: int
    issued: int
    """How many of the decoded instructions had anything to do."""
    stalled_on: int
    """The queue that is full, or that holds the instruction it halted for."""
    word_count: int
    issue_ps: int
    clock_hz: int
    resumed_by: int
    """The instruction whose end it last had to wait for."""
    signal_ps: list[int]
    """A signal's latency: to its own semaphores, then over the control network."""
    formulas: Formulas
    place: int
    level: int
    halted: bool
    deferred: bool
    """It could decode more, but no queue needs that yet."""
    starved: int
    """How many of its queues have no unstarted entry."""
    turned: int
    """The index register of the outermost watched loop that has just begun a turn, or 0."""
    watches: LoopWatch
    """By index register. Null for all but a few processors."""

class SemaphoreState(Pointer):
    count: int
    least_threshold: int
    first_waiter: QueueState
    last_waiter: QueueState

Entries: TypeAlias = list[QueueEntry]
EntryFields: TypeAlias = QueueEntry
QueueFields: TypeAlias = QueueState
WatchFields: TypeAlias = LoopWatch
ProcessorFields: TypeAlias = Processor
SemaphoreFields: TypeAlias = SemaphoreState

def note_retirement(queue: QueueState, time_ps: int) -> None: ...
def retirement_ps(queue: QueueState, ago: int) -> int:
    """The latest is 1 ago, and the ring holds no more than `PREFETCH_RING`."""

def prefetch_entry(queue: QueueState, ahead: int) -> None:
    """Prefetch the entry `ahead` places after `unstarted`. Following the links would stall."""
