"""What changes in a chip as it runs."""

from typing import TypeAlias

from maiaray.emulator.chip.rows import Formulas, Numbers, Row, Step
from maiaray.emulator.sim.pointers import Pointer
from maiaray.emulator.sim.resources import Route

# An event's argument is one of these plus the address of a slot or, for the first, of a queue.
WAKE: int
FINISH: int
FIRST_SIGNAL: int
SECOND_SIGNAL: int
BURST: int

FORESEEN: int

class QueueEntry(Pointer):
    """An issued instruction. Slots are reused."""

    row: Row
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
    queue: EngineQueue
    start_ps: int
    due_ps: int
    """No later than its end."""
    unmoved_bytes: int
    released_by: int
    outer_ps: int
    """For which HBM or the host link was the slowest part of its route."""
    resumed_by: int
    active: bool
    done: bool
    bound: bool
    """The datapath has its operands."""
    indexed: bool
    """The record of its table waits for its start."""
    path: int
    signals_due: int

class EngineQueue(Pointer):
    """Instructions start in order and retire in order; moves and messages overlap in between."""

    oldest: QueueEntry
    unstarted: QueueEntry
    newest: QueueEntry
    processor: Processor
    next_waiter: EngineQueue
    free_ps: int
    last_retired: int
    length: int
    busy: bool
    parked: bool
    """Its next instruction awaits a semaphore, its own issue or `free_ps`."""
    appended: int
    started: int
    coming: Slots
    """A ring of its last slots, by those two counts. Only a hint for the cache."""
    route: Route
    route_source: int
    route_target: int
    """Of its last move."""
    index: int
    lane: int
    uncopied: QueueEntry
    """In a lookahead: the real chip's slot that follows `unstarted`, if it has no copy yet."""

class Processor(Pointer):
    """A control processor, which walks its steps ahead of the engines."""

    step: Step
    words: Numbers
    """Its registers, then a zero, then the results of its steps."""
    rows: Row
    queues: EngineQueue
    time_ps: int
    decoded: int
    issued: int
    """Those of the decoded instructions that had anything to do."""
    stalled_on: int
    """The queue that is full, or that holds the instruction it halted for."""
    word_count: int
    issue_ps: int
    clock_hz: int
    resumed_by: int
    """The instruction whose end it last had to wait for."""
    signal_ps: list[int]
    """To its own semaphores, and over the control network, which carries no data."""
    formulas: Formulas
    place: int
    level: int
    halted: bool

class Semaphore(Pointer):
    count: int
    least_threshold: int
    first_waiter: EngineQueue
    last_waiter: EngineQueue

Slots: TypeAlias = list[QueueEntry]
SlotFields: TypeAlias = QueueEntry
QueueFields: TypeAlias = EngineQueue
ProcessorFields: TypeAlias = Processor
SemaphoreFields: TypeAlias = Semaphore

def foresee(queue: EngineQueue, ahead: int) -> None:
    """Ask the cache for the slot that many after `unstarted`. Following links would stall."""
