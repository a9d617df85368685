"""Writes the records of instructions and their operands, word by word as in trace/words.py."""

from maiaray.chip.registers import Registers
from maiaray.chip.rows import MOVE, Slot
from maiaray.trace.records import Words
from maiaray.trace.words import INEXACT, OPERAND_WORDS

_MOVE = MOVE
_NAMED_WORDS = 2
"""The chip and the instruction, which a row does not hold."""

_ACCESS_WORDS = len(OPERAND_WORDS) - _NAMED_WORDS
_MODE, _OFFSET, _COUNT, _STRIDE = (
    OPERAND_WORDS.index(name) - _NAMED_WORDS
    for name in ("mode", "offset_bytes", "count0", "stride0")
)


def record_instruction(words: Words, chip: int, slot: Slot, end_ps: int, previous: int) -> None:
    row = slot.row
    words.put(chip)
    words.put(slot.identity)
    words.put(row.index)
    words.put(slot.operation)
    words.put(slot.issued_ps)
    words.put(slot.start_ps)
    words.put(end_ps)
    words.put(slot.work)
    words.put(slot.released_by)
    words.put(slot.peer)
    for each in range(2):
        words.put(slot.wait_semaphore[each] if each < row.waits else -1)
        words.put(slot.wait_threshold[each])
        words.put(slot.wait_decrement[each])
    for each in range(2):
        words.put(slot.signal_semaphore[each] if each < row.signals else -1)
        words.put(slot.signal_increment[each])
    words.put(previous)
    words.put(slot.resumed_by)
    outer_ps, to_host = 0, False
    if slot.active and row.action == _MOVE and slot.route is not None:
        outer_ps, to_host = slot.outer_ps + slot.route.outer_latency_ps, slot.route.to_host
    words.put(0 if to_host else outer_ps)
    words.put(outer_ps if to_host else 0)


def record_operands(words: Words, chip: int, slot: Slot, registers: Registers) -> None:
    accesses = slot.row.accesses
    for first in range(0, len(accesses), _ACCESS_WORDS):
        words.put(chip)
        words.put(slot.identity)
        for word in range(first, first + _ACCESS_WORDS):
            words.put(registers.value(accesses[word]))
    if slot.row.indexed:
        slot.indexed = [registers.value(reference) for reference in slot.row.indexed]


def record_indexed(words: Words, chip: int, slot: Slot) -> None:
    """The rows that a gather or scatter chose. Without values, the whole table, as inexact."""
    table = slot.indexed
    assert table is not None
    slot.indexed = None
    offsets = [table[_OFFSET]]
    if slot.values is None:
        table[_MODE] |= INEXACT
    else:
        rows = slot.values.chosen_rows(table[_COUNT])
        offsets = [table[_OFFSET] + row * table[_STRIDE] for row in rows]
        table[_COUNT] = 1
    for offset in offsets:
        table[_OFFSET] = offset
        for word in (chip, slot.identity, *table):
            words.put(word)
