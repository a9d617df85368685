"""One pass over the state that decides timing: to record it, to compare it, or to advance it.

The same code visits every field in all three, and says how the field may differ after a period.
"""

from typing import Any, NamedTuple

import numpy as np

from maiaray.emulator.sim.events import NEVER_PS

_NEVER_PS = NEVER_PS


class StateDiffersError(Exception):
    """The state is not the earlier one a period later."""


class Snapshot(NamedTuple):
    now_ps: int
    words: Any


class StateWalk:
    def __init__(self, now_ps: int, earlier: Snapshot | int, periods: int = 0) -> None:
        """Given a guess at the count of fields, it records. With `periods` it advances."""
        self.now_ps = self.latest_ps = now_ps
        self.periods = periods
        self.records = not isinstance(earlier, Snapshot)
        self.compares = not (self.records or periods)
        if isinstance(earlier, Snapshot):
            self.period_ps, self._words = now_ps - earlier.now_ps, earlier.words
        else:
            self.period_ps, self._words = 0, np.empty(earlier + 1, np.int64)
        self.visited = 0
        self.still_ps = self.most_periods = _NEVER_PS
        """The first event that does not move with the period; and what the loops have left."""

    def snapshot(self) -> Snapshot:
        return Snapshot(self.now_ps, self._words)

    def change(self, value: int) -> int:
        """Visit a field, and give its growth since the earlier state."""
        if self.records:
            if self.visited == len(self._words):
                self._words = np.resize(self._words, 2 * self.visited)
            self._words[self.visited] = value
        self.visited += 1
        earlier: int = self._words[self.visited - 1]
        return value - earlier

    def open_list(self) -> int:
        """What follows may be longer in the earlier state. Give the result to `close_list`."""
        earlier_end = -self.change(0)
        return self.visited - 1 if self.records else earlier_end

    def close_list(self, opened: int) -> None:
        if self.records:
            self._words[opened] = self.visited
        else:
            self.visited = opened

    def require(self, condition: bool) -> None:
        if self.compares and not condition:
            raise StateDiffersError

    def same(self, value: int) -> None:
        self.require(self.change(value) == 0)

    def count(self, value: int) -> int:
        """A total that nothing reads. This and the following give the field's new value."""
        return value + self.periods * self.change(value)

    def shifted(self, value: int, by: int) -> int:
        """A field that must grow by just so much."""
        self.require(self.change(value) == by)
        return value + self.periods * by

    def time(self, time_ps: int, moves: bool) -> int:
        """Of something that `moves` with the period, or else stands still. Not above 0 if unset."""
        moves = moves and time_ps > 0
        if moves:
            self.require(time_ps > self.period_ps)
            self.latest_ps = max(self.latest_ps, time_ps)
        return self.shifted(time_ps, self.period_ps * moves)

    def free(self, time_ps: int) -> int:
        """When something is free again. All times in the past are as good as now."""
        self.latest_ps = max(self.latest_ps, time_ps)
        self.same(max(time_ps - self.now_ps, 0))
        return time_ps + self.periods * self.period_ps * (time_ps > self.now_ps)
