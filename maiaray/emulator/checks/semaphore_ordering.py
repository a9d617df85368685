"""Which signals a wait needs, where several queues signal a semaphore or subtract from it.

Every wait begins by claiming each signal that came before it in this run. A claim stands if,
without that signal, the count falls short even when every other queue has given all that is ordered
after neither the wait nor that signal, and only earlier waits have subtracted. Dropping a claim
weakens the order, so this repeats until none drops. What is left holds in every run: the first wait
to break a claim would have found all earlier claims kept, and so too low a count.
"""

import numpy as np

from maiaray.emulator.checks.dependency_gates import Gates
from maiaray.emulator.checks.history import History, Integers, totals_before, totals_by
from maiaray.emulator.checks.limits import require_checkable
from maiaray.emulator.checks.vector_clocks import Clocks

_PATIENT_ROUNDS = 24
"""Claims can unravel one loop iteration per round. Past this, such a semaphore is judged as if
nothing were known of the order, which ends that at once but may report a race that cannot occur."""


class SemaphoreOrdering:
    """An entry is a signal or a wait. A lane is one queue's signals, or waits, on one semaphore.

    A semaphore's lanes of signals come before its lanes of waits. A wait has a claim on each of
    the former: the last entry that it needs there, or one less than the lane's first.
    """

    def __init__(self, history: History, gates: Gates) -> None:
        signals, waits = (
            each.select(gates.contested[each.semaphore])
            for each in (history.signals, history.waits)
        )
        semaphore, instruction, position, amount, threshold = np.hstack([signals, waits])
        waiting = np.repeat([0, 1], [len(signals.semaphore), len(waits.semaphore)])
        slot = np.where(waiting, history.start_slot[instruction], history.slot[instruction])
        key = (semaphore * 2 + waiting) * history.slots + slot
        order = np.argsort(key, kind="stable")
        self.entries = len(order)
        self.instruction = instruction[order]
        entry_at = np.full(4 * history.count if self.entries else 0, -1, np.int64)
        entry_at[(instruction * 4 + waiting * 2 + position)[order]] = np.arange(self.entries)
        self.entry_at = entry_at
        """By instruction: its two signals, then its two waits."""
        self._tick = history.tick[instruction[order]]
        self._shortfall = (threshold - history.initial[semaphore])[order]
        self._sum = np.concatenate([[0], np.cumsum(amount[order])])
        _, first, lane = np.unique(key[order], return_index=True, return_inverse=True)
        self._lane = lane
        self._first_entry = np.append(first, self.entries)
        self._slot = slot[order][first]
        self._lay_out(semaphore[order][first], waiting[order][first], lane, len(history.group))
        self._rounds = 0
        self._claim_all(history.chip, history.start_ps, history.end_ps)

    def _lay_out(self, semaphore: Integers, waiting: Integers, lane: Integers, count: int) -> None:
        first, end = (np.searchsorted(semaphore, semaphore, side) for side in ("left", "right"))
        givers = totals_by(semaphore, 1 - waiting, count)[semaphore]
        self._first_lane, self._first_waiting_lane, self._end_lane = first, first + givers, end
        self._first_mark = np.concatenate([[0], np.cumsum((end - first) * (1 - waiting))])
        claims = (givers * waiting)[lane]
        require_checkable(claims.sum(), "pairs of a wait and a queue that signals it")
        self.first_claim = np.append(totals_before(claims), claims.sum())
        self._claims = np.empty(claims.sum(), np.int64)
        self._doubted = np.zeros(len(semaphore), np.int64)

    def _claim_all(self, chip: Integers, start_ps: Integers, end_ps: Integers) -> None:
        for wait in range(self.entries):
            waiter = self.instruction[wait]
            first, end = self.first_claim[wait], self.first_claim[wait + 1]
            follows = wait > self._first_entry[self._lane[wait]]
            for claim in range(first, end):
                lane = self._claimed_lane(wait, claim)
                signal = self._first_entry[lane]
                if follows:
                    signal = self._claims[claim - (end - first)] + 1
                while signal < self._first_entry[lane + 1]:
                    giver = self.instruction[signal]
                    if chip[giver] == chip[waiter]:
                        if giver >= waiter or end_ps[giver] > start_ps[waiter]:
                            break
                    elif end_ps[giver] >= start_ps[waiter]:
                        break
                    signal += 1
                self._claims[claim] = signal - 1

    def claimed(self, wait: int, claim: int) -> int:
        """The entry of the signal, or -1."""
        signal: int = self._claims[claim]
        return signal if signal >= self._first_entry[self._claimed_lane(wait, claim)] else -1

    def begin_round(self, clocks: Clocks) -> None:
        self._clocks = clocks
        self._marks = np.zeros(self._first_mark[len(self._slot)], np.int64)
        """How many entries of each lane a lane of signals has been seen to follow."""
        self._later = np.zeros(self.entries, np.int64)
        """What other lanes give only after an entry."""
        self._later_by_claim = np.zeros(len(self._claims), np.int64)
        self._taken = np.zeros(self.entries, np.int64)

    def see_wait(self, wait: int, clock: int) -> None:
        """`clock` must not yet rest on any claim of this wait's instruction."""
        own = self._lane[wait]
        for lane in range(self._first_waiting_lane[own], self._end_lane[own]):
            first, high = self._first_entry[lane], self._first_entry[lane + 1]
            if self._sum[first] == self._sum[high] or (lane != own and self._is_doubted(own)):
                continue
            low, known = first, self._clocks.ticks[clock + self._slot[lane]]
            while low < high:
                middle = (low + high) >> 1
                if self._tick[middle] <= known:
                    low = middle + 1
                else:
                    high = middle
            self._taken[wait] += self._sum[low] - self._sum[first]

    def see_signal(self, signal: int, clock: int) -> None:
        own = self._lane[signal]
        if self._is_doubted(own):
            return
        first_lane = self._first_lane[own]
        rest = self._sum[self._first_entry[own + 1]] - self._sum[signal]
        for lane in range(first_lane, self._end_lane[own]):
            if lane == own:
                continue
            mark = self._first_mark[own] + lane - first_lane
            entry = self._first_entry[lane] + self._marks[mark]
            known = self._clocks.ticks[clock + self._slot[lane]]
            while entry < self._first_entry[lane + 1] and self._tick[entry] <= known:
                self._later[entry] += rest
                if lane >= self._first_waiting_lane[own]:
                    self._later_by_claim[self.first_claim[entry] + own - first_lane] = rest
                entry += 1
            self._marks[mark] = entry - self._first_entry[lane]

    def end_round(self) -> bool:
        """Drop the claims that this round did not bear out. True if all stand."""
        self._rounds += 1
        stable = True
        for wait in range(self.entries):
            for claim in range(self.first_claim[wait], self.first_claim[wait + 1]):
                high = self.claimed(wait, claim)
                if high < 0 or self._needs(wait, claim, high):
                    continue
                stable = False
                low = self._first_entry[self._lane[high]]
                while low < high:
                    middle = (low + high) >> 1
                    if self._needs(wait, claim, middle):
                        low = middle + 1
                    else:
                        high = middle
                self._claims[claim] = low - 1
                if self._rounds >= _PATIENT_ROUNDS:
                    self._doubted[self._first_lane[self._lane[wait]]] = 1
        return stable

    def _needs(self, wait: int, claim: int, signal: int) -> bool:
        lane = self._lane[signal]
        first = self._first_entry[self._first_lane[lane]]
        end = self._first_entry[self._first_waiting_lane[lane]]
        withheld = self._sum[self._first_entry[lane + 1]] - self._sum[signal]
        withheld += max(self._later[wait] - self._later_by_claim[claim], self._later[signal])
        most = self._sum[end] - self._sum[first] - withheld - self._taken[wait]
        return bool(most < self._shortfall[wait])

    def _claimed_lane(self, wait: int, claim: int) -> int:
        lane: int = self._first_lane[self._lane[wait]] + claim - self.first_claim[wait]
        return lane

    def _is_doubted(self, lane: int) -> bool:
        return bool(self._doubted[self._first_lane[lane]])
