"""Writes the findings about races, unwritten memory and unbalanced semaphores."""

import math
from collections.abc import Iterator

import numpy as np

from maiaray.emulator.checks.accesses import Accesses, Use
from maiaray.emulator.checks.history import History, totals_by
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.isa.program import MAX_AXES, Buffer
from maiaray.emulator.trace.words import WRITES, Columns
from maiaray.errors import Finding, text_table
from maiaray.systems.units import format_time


class MemoryReport:
    def __init__(self, history: History, operands: Columns, accesses: Accesses) -> None:
        self._history, self._operands, self._accesses = history, operands, accesses

    def races(self) -> Iterator[Finding]:
        history = self._history
        for _, uses in sorted(self._accesses.races.items()):
            first, second = sorted(uses, key=lambda use: (history.start_ps[use[0]], use[0]))
            lead_ps = int(history.start_ps[second[0]] - history.end_ps[first[0]])
            timing = "In this run they overlapped."
            if lead_ps >= 0:
                lead = format_time(lead_ps)
                timing = f"In this run the first happened to end {lead} before the second began."
            kinds = "two writes" if self._writes(first) and self._writes(second) else ""
            lines = [
                f"Race on {self._name(first[1])}: no wait orders {kinds or 'a read and a write'}.",
                *text_table([self._row(first), self._row(second)]),
                timing,
            ]
            if history.row[first[0]] == history.row[second[0]]:
                lines.append(
                    "The units that run one instruction must keep out of each other's way."
                )
            yield Finding("race", "\n".join(lines), *history.source(second[0]).own)

    def unwritten_reads(self) -> Iterator[Finding]:
        """Except reads that lost a race, for which the race is the better explanation."""
        history = self._history
        racing = {
            (history.source(instruction), self._buffer(operand))
            for uses in self._accesses.races.values()
            for instruction, operand in uses
        }
        for _, (use, byte) in sorted(self._accesses.unwritten.items()):
            source = history.source(use[0])
            if (source, self._buffer(use[1])) not in racing:
                what = f"byte {byte:,} of {self._name(use[1])}"
                headline = f"Read of unwritten memory: nothing has written {what}."
                lines = [headline, *text_table([self._row(use, "reads")])]
                yield Finding("unwritten-read", "\n".join(lines), *source.own)

    def unwritten_outputs(self, wholes: list[int]) -> Iterator[Finding]:
        """`wholes` stand for the host's reads. A chip may leave an output to the other chips."""
        reported = set()
        written = [each for each in wholes if self._accesses.is_ever_written(each)]
        begun = {self._buffer(each) for each in written}
        for operand in written + [each for each in wholes if self._buffer(each) not in begun]:
            buffer = self._buffer(operand)
            if buffer not in reported and (byte := self._accesses.first_unwritten(operand)) >= 0:
                reported.add(buffer)
                message = (
                    f"Unwritten output: nothing writes byte {byte:,} of the {buffer.size_bytes:,} "
                    f"of {self._name(operand)}, which is declared at {buffer.source}."
                )
                place = buffer.source.own if buffer.source else (None, None)
                yield Finding("unwritten-output", message, *place)

    def _buffer(self, operand: int) -> Buffer:
        return self._history.program.buffers[int(self._operands["buffer"][operand])]

    def _writes(self, use: Use) -> bool:
        return bool(self._operands["mode"][use[1]] & WRITES)

    def _name(self, operand: int) -> str:
        buffer = self._buffer(operand)
        chip, unit = (int(self._operands[word][operand]) for word in ("chip", "unit"))
        place = f"chip {chip}"
        if buffer.level != Level.DEVICE:
            place += f", {buffer.level.unit_name(unit, self._history.layout)}"
        return f"`{buffer.name}` in the {buffer.memory_name} of {place}"

    def _row(self, use: Use, verb: str = "") -> tuple[str, ...]:
        history, (instruction, operand) = self._history, use
        words = {name: int(column[operand]) for name, column in self._operands.items()}
        axes = [(words[f"count{axis}"], words[f"stride{axis}"]) for axis in range(MAX_AXES)]
        first, item_bytes = words["offset_bytes"], words["item_bytes"]
        size_bytes = item_bytes * math.prod(count for count, _ in axes)
        span_bytes = item_bytes + sum((count - 1) * stride for count, stride in axes)
        share = f"{size_bytes:,} of " if size_bytes < span_bytes else ""
        verb = verb or ("writes" if self._writes(use) else "reads")
        return (
            history.queue_name(instruction),
            f"{verb} {share}bytes {first:,} to {first + span_bytes - 1:,}",
            f"at {format_time(int(history.start_ps[instruction]))}",
            str(history.source(instruction)),
        )


def unbalanced(history: History) -> Iterator[Finding]:
    """Explicit ones that end changed. One that waits only `reach` is a counter, and may."""
    waits, signals, count = history.waits, history.signals, len(history.group)
    if history.inferred.all():
        return
    given = totals_by(signals.semaphore, signals.amount, count)
    taken = totals_by(waits.semaphore, waits.amount, count)
    awaited = np.bincount(waits.semaphore, minlength=count) > 0
    wrong = np.flatnonzero((given != taken) & ((taken > 0) | ~awaited) & ~history.inferred)
    _, firsts, repeats = np.unique(history.group[wrong], return_index=True, return_counts=True)
    for semaphore, alike in zip(wrong[firsts].tolist(), repeats.tolist(), strict=True):
        group, name, place = history.describe_semaphore(semaphore)
        rows, last = [], []
        for verb, conditions in (("given", signals), ("taken", waits)):
            own = conditions.select((conditions.semaphore == semaphore) & (conditions.amount > 0))
            amounts: dict[str, int] = {}
            program_rows = history.row[own.instruction]
            for row, first in zip(*np.unique(program_rows, return_index=True), strict=True):
                line = str(history.source(own.instruction[first]))
                amounts[line] = amounts.get(line, 0) + own.amount[program_rows == row].sum()
            rows += [(f"{amount:,} {verb}", line) for line, amount in amounts.items()]
            last.append(own.instruction[-1:])
        surplus = int(given[semaphore] - taken[semaphore])
        fate = f"starts at {group.initial} and ends at {group.initial + surplus}"
        if not awaited[semaphore]:
            fate = "is signalled and never awaited"
        more = f" (and {alike - 1} more)" if alike > 1 else ""
        lines = [f"Unbalanced semaphore: `{name}` of {place}{more} {fate}.", *text_table(rows)]
        yield Finding("unbalanced", "\n".join(lines), *history.source(last[surplus < 0][0]).own)
