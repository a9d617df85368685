"""Which instructions each instruction could not have started without.

A gate stands for one or more ends of instructions. Those that need it start after all of them.
"""

import numpy as np
from numpy.typing import NDArray

from maiaray.emulator.checks.history import History, Integers, SyncOps, totals_before, totals_by

LINKS = 3
"""The gates that an instruction needs or gives: two by semaphores, one by its control processor."""


class Gates:
    """For the semaphores where counting is enough. The others are `contested`."""

    def __init__(self, history: History) -> None:
        waits, signals = history.waits, history.signals
        self.needs = np.full(history.count * LINKS, -1, np.int64)
        self.gives = np.full(history.count * LINKS, -1, np.int64)
        self.contested = _contested(history)
        if self.contested.any():
            waits = waits.select(~self.contested[waits.semaphore])
        followers, halts = history.halts()
        causes, cause = np.unique(halts, return_inverse=True)
        self.needs[followers * LINKS + 2] = cause
        self.gives[causes * LINKS + 2] = np.arange(len(causes))

        waiting, last = _last_signals(history, waits)
        closes = np.zeros(len(signals.semaphore), bool)
        closes[last] = True
        closers = np.flatnonzero(closes)
        # A gate takes the signals since the gate before. Earlier ones are ordered before those:
        # by their queue, or because an inferred stage signals only after it has waited.
        gate = totals_before(closes.astype(np.int64))
        useful = np.append(signals.semaphore[closers], -1)[gate] == signals.semaphore
        gate += len(causes)
        self.gives[signals.instruction * LINKS + signals.position] = np.where(useful, gate, -1)
        self.needs[(waits.instruction * LINKS + waits.position)[waiting]] = gate[last]
        self.last_giver = np.concatenate([causes, signals.instruction[closers]])


def _contested(history: History) -> NDArray[np.bool_]:
    """Explicit semaphores that several queues signal, or that several await and any subtracts."""
    count = len(history.group)
    if history.inferred.all():
        return np.zeros(count, bool)

    def shared(conditions: SyncOps) -> NDArray[np.bool_]:
        semaphore, slot = conditions.semaphore, history.slot[conditions.instruction]
        changes = (semaphore[1:] == semaphore[:-1]) & (slot[1:] != slot[:-1])
        return np.bincount(semaphore[1:][changes], minlength=count) > 0

    waits = history.waits
    taken = totals_by(waits.semaphore, waits.amount, count) > 0
    awaited = np.bincount(waits.semaphore, minlength=count) > 0
    contested: NDArray[np.bool_] = (shared(history.signals) & awaited) | (shared(waits) & taken)
    contested &= ~history.inferred
    return contested


def _last_signals(history: History, waits: SyncOps) -> tuple[Integers, Integers]:
    """The waits that needed any signal, and the one that brought each to its threshold."""
    signals, count = history.signals, len(history.group)
    taken = totals_before(waits.amount)
    # An instruction tests both of its waits before it subtracts anything.
    twice = np.flatnonzero(waits.instruction[1:] == waits.instruction[:-1])
    twice = twice[waits.semaphore[twice] == waits.semaphore[twice + 1]]
    taken[twice + 1] = taken[twice]
    spare = history.initial + totals_before(totals_by(waits.semaphore, waits.amount, count))
    needed = waits.threshold + taken - spare[waits.semaphore]
    waiting = np.flatnonzero(needed > 0)
    others = totals_before(totals_by(signals.semaphore, signals.amount, count))
    reached = (needed + others[waits.semaphore])[waiting]
    return waiting, np.searchsorted(np.cumsum(signals.amount), reached)
