"""A program as control processors read it. chip/microcode.py says how it comes about."""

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

class Step(Pointer):
    code: int
    target: int
    target_index: int
    source: int
    source_index: int
    """An assignment counts on from its target and its source by what these words hold."""
    jump: int
    """In steps from this one."""
    factor: int
    a: Formula
    b: Formula

class Span:
    """Of the code's further formulas."""

    first: int
    count: int

class Row(Pointer):
    """An instruction for a queue."""

    index: int
    """In the program."""
    queue: int
    """Among its processor's."""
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
    numbers: Span
    """What the datapath needs."""
    accesses: Span
    """What the trace holds of each operand."""
    indexed: Span
    """The same of the table of a gather or scatter."""

Formulas: TypeAlias = Formula
StepFields: TypeAlias = Step
RowFields: TypeAlias = Row

def value_of(words: Numbers, formula: Formula) -> int: ...
