"""Explicit semaphores that a launch does not leave as it found them."""

from collections.abc import Iterator

import numpy as np

from maiaray.emulator.checks.history import History, totals_by
from maiaray.emulator.checks.text_table import table
from maiaray.errors import Finding


def unbalanced(history: History) -> Iterator[Finding]:
    """One that waits only `reach` is a counter, and may end anywhere."""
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
        lines = [f"Unbalanced semaphore: `{name}` of {place}{more} {fate}.", *table(rows)]
        yield Finding("unbalanced", "\n".join(lines), *history.source(last[surplus < 0][0]).own)
