# cython: boundscheck=False, overflowcheck=False
# Checks would keep the loops from being vectorised. Every clock that they see was given out here.
"""Vector clocks. Each is named by where it begins in one array."""

import numpy as np

from maiaray.emulator.checks.limits import require_checkable


class Clocks:
    def __init__(self, slots: int) -> None:
        """Begins with a clock of zeros for each slot."""
        self.slots = slots
        require_checkable(slots * slots, "entries of vector clocks")
        self.ticks = np.zeros(slots * slots, np.int32)
        self._used = slots * slots
        self._spare = -1
        """A released clock, whose first tick is the number of the next."""

    def join(self, clock: int, other: int) -> None:
        for slot in range(self.slots):
            self.ticks[clock + slot] = max(self.ticks[clock + slot], self.ticks[other + slot])

    def copy(self, other: int) -> int:
        if self._spare >= 0:
            clock = self._spare * self.slots
            self._spare = self.ticks[clock]
        else:
            clock = self._used
            self._used += self.slots
            if self._used > len(self.ticks):
                require_checkable(self._used, "entries of vector clocks")
                room = np.zeros(self.slots * (clock // self.slots // 2 + 1), np.int32)
                self.ticks = np.concatenate([self.ticks, room])
        for slot in range(self.slots):
            self.ticks[clock + slot] = self.ticks[other + slot]
        return clock

    def release(self, clock: int) -> None:
        self.ticks[clock] = self._spare
        self._spare = clock // self.slots
