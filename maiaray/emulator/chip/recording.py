"""Writes the records of instructions and their operands, word by word as in trace/words.py."""

import cython

from maiaray.emulator.chip.bound_operands import BoundOperands
from maiaray.emulator.trace.records import WordBuffer
from maiaray.emulator.trace.words import INEXACT, OPERAND_WORDS

if not cython.compiled:
    from maiaray.emulator.chip.microcode_structs import MOVE, value_of
    from maiaray.emulator.chip.state_structs import Processor, QueueEntry

_NAMED_WORDS = 2
"""The chip and the instruction, which a row does not hold."""

_ACCESS_WORDS = len(OPERAND_WORDS) - _NAMED_WORDS
_MODE, _OFFSET, _COUNT, _STRIDE = (
    OPERAND_WORDS.index(name) - _NAMED_WORDS
    for name in ("mode", "offset_bytes", "count0", "stride0")
)


def record_instruction(
    words: WordBuffer, chip: int, entry: QueueEntry, end_ps: int, previous: int
) -> None:
    row = entry.row
    words.put(chip)
    words.put(entry.identity)
    words.put(row.index)
    words.put(entry.operation)
    words.put(entry.issued_ps)
    words.put(entry.start_ps)
    words.put(end_ps)
    words.put(entry.work)
    words.put(entry.released_by)
    words.put(entry.peer)
    for each in range(2):
        words.put(entry.wait_semaphore[each] if each < row.waits else -1)
        words.put(entry.wait_threshold[each])
        words.put(entry.wait_decrement[each])
    for each in range(2):
        words.put(entry.signal_semaphore[each] if each < row.signals else -1)
        words.put(entry.signal_increment[each])
    words.put(previous)
    words.put(entry.resumed_by)
    outer_ps, to_host = 0, False
    if entry.active and row.action == MOVE:
        outer_ps, to_host = entry.outer_ps + entry.route.outer_latency_ps, entry.route.to_host
    words.put(0 if to_host else outer_ps)
    words.put(outer_ps if to_host else 0)


def record_operands(
    words: WordBuffer, chip: int, entry: QueueEntry, processor: Processor
) -> list[int] | None:
    """Returns the record of a gather's or scatter's table, whose rows are not yet known."""
    accesses, table, formulas = entry.row.accesses, entry.row.indexed, processor.formulas
    for at in range(accesses.count):
        if at % _ACCESS_WORDS == 0:
            words.put(chip)
            words.put(entry.identity)
        words.put(value_of(processor.words, formulas[accesses.first + at]))
    if not table.count:
        return None
    return [value_of(processor.words, formulas[table.first + at]) for at in range(table.count)]


def record_indexed(
    words: WordBuffer, chip: int, identity: int, table: list[int], running: BoundOperands | None
) -> None:
    """The rows that a gather or scatter chose. Without values, the whole table, as inexact."""
    offsets = [table[_OFFSET]]
    if running is None:
        table[_MODE] |= INEXACT
    else:
        rows = running.chosen_rows(table[_COUNT])
        offsets = [table[_OFFSET] + row * table[_STRIDE] for row in rows]
        table[_COUNT] = 1
    for offset in offsets:
        table[_OFFSET] = offset
        for word in (chip, identity, *table):
            words.put(word)
