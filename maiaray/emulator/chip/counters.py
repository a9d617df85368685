"""A chip's performance counters: for each unit, and for each operation of a launch."""

from array import array
from collections.abc import Sequence

import cython

from maiaray.emulator.chip.meters import Meter
from maiaray.emulator.sim.events import EventQueue
from maiaray.emulator.trace.records import WordBuffer
from maiaray.emulator.trace.words import OPERATION_WORDS

if not cython.compiled:
    from ctypes import memset

    from maiaray.emulator.chip.microcode_structs import COMPUTE, Numbers, value_of
    from maiaray.emulator.chip.state_structs import Processor, QueueEntry

_METERS, _ISSUES, _OPERAND_BYTES = len(Meter), int(Meter.ISSUES), int(Meter.OPERAND_BYTES)
_TENSOR_CYCLES, _VECTOR_CYCLES = int(Meter.TENSOR_CYCLES), int(Meter.VECTOR_CYCLES)
_OPERATION_WIDTH = len(OPERATION_WORDS)


class Counters:
    def __init__(self, events: EventQueue, places: int) -> None:
        self._events = events
        self._places = places
        self._meters: Numbers = cython.cast(Numbers, self._events.arena.take(8 * _METERS * places))
        self._operations: Numbers = self._meters
        self._operation_count = self._room = 0
        self._events.footprint.add_object(self)

    def meters(self) -> "array[int]":
        """Each unit's counters, since the run began."""
        return array("q", [self._meters[at] for at in range(_METERS * self._places)])

    def operations(self) -> "array[int]":
        words = _OPERATION_WIDTH * self._operation_count
        return array("q", [self._operations[at] for at in range(words)])

    def take_operations(self, chip: int, words: WordBuffer) -> None:
        """Move the records that are not blank to `words`, each after its chip and operation."""
        for operation in range(self._operation_count):
            own = self._words_of(operation)
            if own[0] or own[8]:
                words.put(chip)
                words.put(operation)
                for at in range(_OPERATION_WIDTH):
                    words.put(own[at])
                    own[at] = 0

    def add_operation(self, operation: int, other: Sequence[int]) -> None:
        """Merge in a record of more of an operation's instructions, as `note_end` would."""
        words = self._words_of(operation)
        if other[0]:
            words[1] = min(words[1], other[1]) if words[0] else other[1]
            words[2] = max(words[2], other[2])
        if other[7] and (not words[7] or (other[3] and not words[3])):
            words[7] = other[7]
        elif other[7] and bool(other[3]) == bool(words[3]):
            words[7] = min(words[7], other[7])
        for at in (0, 3, 4, 5, 6, 8):
            words[at] += other[at]

    def copy(self, other: "Counters") -> None:
        self.begin(other._operation_count)
        for at in range(_OPERATION_WIDTH * self._operation_count):
            self._operations[at] = other._operations[at]
        for at in range(_METERS * self._places):
            self._meters[at] = other._meters[at]

    def share_meters(self, other: "Counters") -> None:
        self._meters = other._meters

    def begin(self, operations: int) -> None:
        self._operation_count = operations
        size_bytes = 8 * _OPERATION_WIDTH * operations
        if operations > self._room:
            self._room = 2 * operations
            self._operations = cython.cast(Numbers, self._events.arena.take(2 * size_bytes))
            self._events.footprint.add(self._operations, min(size_bytes, 256))
        memset(cython.address(self._operations[0]), 0, size_bytes)

    def note_compute(self, entry: QueueEntry, processor: Processor) -> None:
        """Count a compute instruction, when it is issued."""
        row, at = entry.row, processor.place * _METERS
        if not self._meters[at + _OPERAND_BYTES]:
            self._events.footprint.add(cython.address(self._meters[at]), 8 * _METERS)
        effort = value_of(processor.words, row.effort)
        self._meters[at + row.meter] += effort
        self._meters[at + _OPERAND_BYTES] += value_of(processor.words, row.local_bytes)
        self._meters[at + (_TENSOR_CYCLES if row.on_tensor_unit else _VECTOR_CYCLES)] += entry.work
        self._words_of(entry.operation)[8] += effort * row.on_tensor_unit

    def note_issues(self, processor: Processor) -> None:
        self._meters[processor.place * _METERS + _ISSUES] += processor.decoded

    def note_end(self, entry: QueueEntry, end_ps: int) -> None:
        words, row = self._words_of(entry.operation), entry.row
        if words[0] == 0 or entry.start_ps < words[1]:
            words[1] = entry.start_ps
        words[0] += 1
        words[2] = end_ps
        if row.action == COMPUTE:
            # The vector processor may prepare weights long before their activations come.
            multiplied, on_tensor_unit = words[3] != 0, row.on_tensor_unit
            if words[7] == 0 or (on_tensor_unit and not multiplied):
                words[7] = entry.start_ps
            elif on_tensor_unit == multiplied:
                words[7] = min(words[7], entry.start_ps)
            words[3 if on_tensor_unit else 4] += entry.work
        words[5] += entry.work * row.reads_hbm
        words[6] += entry.work * row.writes_hbm

    def _words_of(self, operation: int) -> Numbers:
        if not 0 <= operation < self._operation_count:
            raise IndexError(f"there is no operation {operation}")
        words: Numbers = cython.cast(
            Numbers, cython.address(self._operations[operation * _OPERATION_WIDTH])
        )
        return words
