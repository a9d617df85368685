"""A finished launch as columns, with each instruction's place in its queue.

Instructions are numbered chip by chip in the order in which they retired, so no number depends on
how the chips were dealt to processes.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maiaray.emulator.chip.places import unit_at
from maiaray.emulator.isa.program import (
    PLACE_BITS,
    EngineKind,
    Opcode,
    Program,
    Semaphores,
    SourceLine,
)
from maiaray.emulator.trace.words import Columns
from maiaray.systems.schema import ChipLayout

Integers = NDArray[np.int64]

_PLACE_MASK = (1 << PLACE_BITS) - 1


class SyncOps(NamedTuple):
    """All waits or all signals, by semaphore and then by instruction."""

    semaphore: Integers
    """Numbered across the chips."""
    instruction: Integers
    position: Integers
    """Whether it is the instruction's first or second."""
    amount: Integers
    """What it subtracts or adds."""
    threshold: Integers
    """A wait's threshold. For signals it repeats the amount."""

    def select(self, chosen: NDArray[np.bool_]) -> "SyncOps":
        return SyncOps(*(column[chosen] for column in self))


class History:
    """A queue has one slot in a vector clock, and the instruction with tick n is its n-th.

    Messages overlap, so a network queue has a second slot, which counts starts instead of ends.
    """

    def __init__(self, program: Program, layout: ChipLayout, chips: int, words: Columns) -> None:
        self.program, self.layout, self.chips = program, layout, chips
        self.chip, self.row = words["chip"], words["row"]
        self.start_ps, self.end_ps = words["start_ps"], words["end_ps"]
        self.count = len(self.row)
        self.first_of_chip = np.searchsorted(self.chip, np.arange(chips + 1))
        self._identity = words["instruction"]
        self._places = 1 + layout.clusters + layout.tiles
        self._number_issues()
        self._number_queues()
        self._pair_messages(words["peer"])
        self._number_semaphores()
        self.waits = self._conditions(words, "wait", "decrement", "threshold")
        self.signals = self._conditions(words, "signal", "increment", "increment")

    def find(self, chip: Integers, identity: Integers) -> Integers:
        """The numbers of the instructions that have these ids."""
        return self._by_issue[self._issue_position(chip, identity)]

    def halts(self) -> tuple[Integers, Integers]:
        """Instructions that are their queue's first since a control processor halted, and why."""
        halting = np.array([each.queue.engine == EngineKind.CONTROL for each in self._rows], bool)
        halted = halting[self.row]
        if not halted.any():
            return self.row[:0], self.row[:0]
        positions = np.where(halted[self._by_issue], np.arange(self.count), -1)
        latest = np.empty(self.count, np.int64)
        latest[self._by_issue] = np.maximum.accumulate(positions)
        own = latest >= self._first_issue[self._processor(self.chip, self._identity)]
        fresh = (self.previous < 0) | (latest[self.previous] != latest)
        followers = np.flatnonzero(own & fresh & ~halted)
        return followers, self._by_issue[latest[followers]]

    def source(self, instruction: int) -> SourceLine:
        return self.program.sources[self._rows[int(self.row[instruction])].source]

    def queue_name(self, instruction: int) -> str:
        level, unit = unit_at(int(self._identity[instruction]) & _PLACE_MASK, self.layout)
        queue = self._rows[int(self.row[instruction])].queue
        return f"chip {self.chip[instruction]}, {level.unit_name(unit, self.layout)}, {queue.name}"

    def describe_semaphore(self, semaphore: int) -> tuple[Semaphores, str, str]:
        """Its group, its name and its place."""
        number = int(self.group[semaphore])
        group = self.program.semaphores[number]
        chip, on_chip = divmod(semaphore, self._semaphores_per_chip)
        offset = on_chip - int(np.argmax(self.group == number))
        unit = group.level.unit_name(offset // group.count_per_unit, self.layout)
        return group, group.name_of(offset), f"chip {chip}, {unit}"

    def _processor(self, chip: Integers, identity: Integers) -> Integers:
        return chip * self._places + (identity & _PLACE_MASK)

    def _issue_position(self, chip: Integers, identity: Integers) -> Integers:
        return self._first_issue[self._processor(chip, identity)] + (identity >> PLACE_BITS) - 1

    def _number_issues(self) -> None:
        processor = self._processor(self.chip, self._identity)
        self._first_issue = totals_before(np.bincount(processor))
        self._by_issue = np.empty(self.count, np.int64)
        self._by_issue[self._issue_position(self.chip, self._identity)] = np.arange(self.count)

    def _number_queues(self) -> None:
        self._rows = self.program.instructions
        queues = {queue: n for n, queue in enumerate(dict.fromkeys(e.queue for e in self._rows))}
        by_row = np.array([queues[each.queue] for each in self._rows], np.int64)
        key = self._processor(self.chip, self._identity) * len(queues) + by_row[self.row]
        lengths = np.bincount(key)
        overlaps = [queue.engine in (EngineKind.SEND, EngineKind.RECEIVE) for queue in queues]
        second = np.resize(np.array(overlaps, np.int64), len(lengths))
        widths = (lengths > 0) * (1 + second)
        self.slots = int(widths.sum())
        self.slot = totals_before(widths)[key]
        self.start_slot = self.slot + second[key]
        order = stable_order(self.slot)
        self.tick = np.empty(self.count, np.int64)
        self.tick[order] = np.arange(self.count) - np.repeat(totals_before(lengths), lengths) + 1
        self.previous = np.empty(self.count, np.int64)
        """In the same queue, or -1."""
        self.previous[order] = np.roll(order, 1)
        self.previous[self.tick == 1] = -1

    def _pair_messages(self, peer: Integers) -> None:
        opcodes = np.array([each.opcode for each in self._rows], np.uint8)[self.row]
        lanes = np.array([each.queue.lane for each in self._rows], np.int64)

        def ends(opcode: Opcode, sender: Integers, receiver: Integers) -> Integers:
            found = np.flatnonzero(opcodes == opcode)
            stream = (lanes[self.row[found]] * self.chips + sender[found]) * self.chips
            return found[stable_order(stream + receiver[found])]

        sends, receives = ends(Opcode.SEND, self.chip, peer), ends(Opcode.RECEIVE, peer, self.chip)
        self.partner = np.full(self.count, -1, np.int64)
        """The other end of a message, or -1."""
        self.partner[sends], self.partner[receives] = receives, sends
        self.receipt = np.arange(self.count)
        """For a send its receive, whose end also shows that all has been read. Else itself."""
        self.receipt[sends] = receives

    def _number_semaphores(self) -> None:
        groups = self.program.semaphores
        sizes = [each.count_per_unit * each.level.units(self.layout) for each in groups]
        self._semaphores_per_chip = sum(sizes)
        self.group = np.tile(np.repeat(np.arange(len(groups)), sizes), self.chips)
        self.initial = np.array([each.initial for each in groups], np.int64)[self.group]
        self.inferred = np.array([each.inferred for each in groups], bool)[self.group]

    def _conditions(self, words: Columns, name: str, amount: str, threshold: str) -> SyncOps:
        def paired(word: str) -> Integers:
            return np.stack([words[f"{word}0"], words[f"{word}1"]], axis=1).ravel()

        semaphores = paired(name)
        present = np.flatnonzero(semaphores >= 0)
        semaphores, per_chip = semaphores[present], self._semaphores_per_chip
        # Another chip's are recorded from (its rank + 1) times a chip's count.
        semaphores += np.where(semaphores < per_chip, self.chip[present >> 1], -1) * per_chip
        order = stable_order(semaphores)
        present = present[order]
        amounts = paired(amount)[present]
        thresholds = amounts if threshold == amount else paired(threshold)[present]
        return SyncOps(semaphores[order], present >> 1, present & 1, amounts, thresholds)


def stable_order(keys: Integers) -> Integers:
    # NumPy sorts 16 bits in linear time.
    return np.argsort(keys.astype(np.min_scalar_type(keys.max(initial=0))), kind="stable")


def totals_before(amounts: Integers) -> Integers:
    return np.cumsum(amounts) - amounts


def totals_by(keys: Integers, amounts: Integers, count: int) -> Integers:
    """The sum for each of `count` keys, which must be in order."""
    running = np.concatenate([[0], np.cumsum(amounts)])
    return np.diff(running[np.searchsorted(keys, np.arange(count + 1))])
