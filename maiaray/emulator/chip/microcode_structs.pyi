"""The structs of a program as control processors read it. chip/microcode.py builds them."""

from typing import TypeAlias

from maiaray.emulator.sim.pointers import Pointer

# What the sequencer does with a row.
PASS: int
COMPUTE: int
MOVE: int
SEND: int
RECEIVE: int
LOAD: int

# The codes of steps.
ASSIGN: int
"""`a` plus the source, modulo `factor` unless that is 0."""
ISSUE: int
"""The target is a row."""
LOOP: int
"""`a` times. The target is the index, and the word after it the count."""
END: int
SKIP: int
"""Jump if `a` is 0."""
STOP: int
SUM: int
"""`a + factor * b`"""
MULTIPLY: int
DIVIDE: int
MODULO: int
MINIMUM: int
MAXIMUM: int
LESS: int
EQUAL: int

Numbers: TypeAlias = list[int]

class Formula(Pointer):
    """A constant plus two of a processor's words. Their bounds prove that it fits in 64 bits."""

    constant: int
    first: int
    second: int

class MicroStep(Pointer):
    code: int
    target: int
    target_index: int
    source: int
    source_index: int
    """An assignment adds the values of these two index words to its target and its source."""
    jump: int
    """In steps from this one."""
    factor: int
    a: Formula
    b: Formula

class FormulaSpan:
    """A range of the microcode's extra formulas."""

    first: int
    count: int

class CodeRow(Pointer):
    """An instruction for a queue."""

    index: int
    """The instruction's position in the program."""
    queue: int
    """The queue's position among its control processor's queues."""
    action: int
    waits: int
    signals: int
    priority: int
    meter: int
    halts: bool
    """The control processor issues nothing more until this is done."""
    reads_hbm: bool
    writes_hbm: bool
    drains: bool
    """It may read what an earlier move of its queue writes, so it cannot overlap one."""
    on_tensor_unit: bool
    control_only: bool
    """Every operand is a control buffer, so it has values even in a timing-only run."""
    wait_contested: list[bool]
    signal_remote: list[bool]
    loaded_register: int
    valid: Formula
    active: Formula
    work: Formula
    """Cycles or bytes."""
    operation: Formula
    local_bytes: Formula
    effort: Formula
    source_place: Formula
    target_place: Formula
    wait_semaphore: list[Formula]
    wait_threshold: list[Formula]
    wait_decrement: list[Formula]
    signal_semaphore: list[Formula]
    signal_increment: list[Formula]
    peer: Formula
    path: Formula
    numbers: FormulaSpan
    """What the datapath needs."""
    accesses: FormulaSpan
    """What the trace holds of each operand."""
    indexed: FormulaSpan
    """The same, for the table of a gather or scatter."""

Formulas: TypeAlias = Formula
MicroStepFields: TypeAlias = MicroStep
RowFields: TypeAlias = CodeRow

def value_of(words: Numbers, formula: Formula) -> int: ...
