"""Walks a finished launch with vector clocks, to find the order that holds in every run."""

from collections.abc import Callable

import numpy as np

from maiaray.emulator.checks.accesses import Accesses
from maiaray.emulator.checks.dependency_gates import LINKS, Gates
from maiaray.emulator.checks.history import History
from maiaray.emulator.checks.semaphore_ordering import SemaphoreOrdering
from maiaray.emulator.checks.vector_clocks import Clocks

_LINKS = LINKS


def order_accesses(history: History, fresh: Callable[[], Accesses]) -> Accesses:
    """Accesses that have seen every instruction, with the clock of what must come before it."""
    gates = Gates(history)
    ordering = SemaphoreOrdering(history, gates)
    # In most kernels every claim stands, and then the first round is also the last.
    accesses = fresh()
    _Round(history, gates, ordering, accesses).run()
    if ordering.end_round():
        return accesses
    accesses = fresh()
    while True:
        _Round(history, gates, ordering, None).run()
        if ordering.end_round():
            _Round(history, gates, ordering, accesses).run()
            return accesses


class _Round:
    """Each contested signal is a gate too, and so is each start in a network queue.

    A gate has a clock only from its first giver to its last user.
    """

    def __init__(
        self, history: History, gates: Gates, ordering: SemaphoreOrdering, accesses: Accesses | None
    ) -> None:
        self._ordering, self._accesses = ordering, accesses
        self._slot, self._start_slot, self._tick = history.slot, history.start_slot, history.tick
        self._signals_cross = history.program.signals_other_chips
        self._partner, self._receipt = history.partner, history.receipt
        self._chip, self._end = history.chip, history.first_of_chip[1:].copy()
        self._next = history.first_of_chip[: history.chips].copy()
        """Each chip's first instruction that has not ended."""
        self._needs, self._gives, self._last_giver = gates.needs, gates.gives, gates.last_giver
        self._first_contested = len(gates.last_giver)
        self._first_start = self._first_contested + ordering.entries

        messages = np.flatnonzero(history.slot != history.start_slot)
        messages = messages[np.argsort(history.slot[messages], kind="stable")]
        self._messages = messages
        numbers = np.zeros(history.count, np.int64)
        numbers[messages] = np.arange(len(messages))
        self._message_number = numbers
        users = np.bincount(gates.needs + 1, minlength=1 + self._first_start + len(messages))[1:]
        users[self._first_start :] = 1 + (history.partner[messages] >= 0)
        self._users = users
        self._clock_of = np.full(len(users), -1, np.int64)
        self._clocks = Clocks(history.slots)

    def run(self) -> None:
        ordering = self._ordering
        ordering.begin_round(self._clocks)
        if self._accesses is not None:
            self._accesses.clocks = self._clocks
        for wait in range(ordering.entries):
            for claim in range(ordering.first_claim[wait], ordering.first_claim[wait + 1]):
                signal = ordering.claimed(wait, claim)
                if signal >= 0:
                    self._users[self._first_contested + signal] += 1
        remaining = len(self._slot)
        while remaining:
            before = remaining
            for chip in range(len(self._next)):
                while self._next[chip] < self._end[chip] and self._retire(self._next[chip]):
                    self._next[chip] += 1
                    remaining -= 1
            if remaining == before:
                raise AssertionError("the records of the chips wait for each other")

    def _retire(self, instruction: int) -> bool:
        """False if another chip must go on first."""
        slot = self._slot[instruction]
        clock = slot * self._clocks.slots
        if slot == self._start_slot[instruction]:
            if self._signals_cross and not self._can_start(instruction):
                return False
            self._start(instruction)
            self._touch(instruction, clock)
        elif not self._retire_message(instruction, clock):
            return False
        for link in range(_LINKS):
            self._give(self._gives[instruction * _LINKS + link], clock)
        if self._ordering.entries:
            for position in range(2):
                signal = self._ordering.entry_at[instruction * 4 + position]
                if signal >= 0:
                    self._ordering.see_signal(signal, clock)
                    self._give(self._first_contested + signal, clock)
        return True

    def _retire_message(self, instruction: int, clock: int) -> bool:
        partner = self._partner[instruction]
        if not self._start_through(instruction):
            return False
        if partner >= 0 and not self._start_through(partner):
            return False
        own = self._first_start + self._message_number[instruction]
        started = self._clocks.copy(self._clock_of[own])
        self._use(own, started)
        if partner >= 0:
            self._use(self._first_start + self._message_number[partner], started)
            if self._receipt[instruction] == instruction:
                self._touch(instruction, started)
        self._clocks.join(clock, started)
        self._clocks.release(started)
        self._clocks.ticks[clock + self._slot[instruction]] = self._tick[instruction]
        return True

    def _start_through(self, last: int) -> bool:
        """Start a network queue's instructions up to `last`, as far as their gates allow."""
        slot = self._start_slot[last]
        clock = slot * self._clocks.slots
        end = self._message_number[last] + 1
        for number in range(end - self._tick[last] + self._clocks.ticks[clock + slot], end):
            instruction = self._messages[number]
            if not self._can_start(instruction):
                return False
            self._start(instruction)
            if self._receipt[instruction] != instruction:
                self._touch(instruction, clock)
            self._give(self._first_start + number, clock)
        return True

    def _can_start(self, instruction: int) -> bool:
        """Whether all that it needs has been gone through."""
        ordering = self._ordering
        for link in range(_LINKS):
            gate = self._needs[instruction * _LINKS + link]
            if gate >= 0 and not self._has_retired(self._last_giver[gate]):
                return False
        for position in range(2, 4 if ordering.entries else 2):
            wait = ordering.entry_at[instruction * 4 + position]
            if wait < 0:
                continue
            for claim in range(ordering.first_claim[wait], ordering.first_claim[wait + 1]):
                signal = ordering.claimed(wait, claim)
                if signal >= 0 and not self._has_retired(ordering.instruction[signal]):
                    return False
        return True

    def _has_retired(self, instruction: int) -> bool:
        return bool(instruction < self._next[self._chip[instruction]])

    def _start(self, instruction: int) -> None:
        slot = self._start_slot[instruction]
        clock = slot * self._clocks.slots
        for link in range(_LINKS):
            self._use(self._needs[instruction * _LINKS + link], clock)
        if self._ordering.entries:
            self._pass_contested(instruction, clock)
        self._clocks.ticks[clock + slot] = self._tick[instruction]

    def _pass_contested(self, instruction: int, clock: int) -> None:
        ordering = self._ordering
        for position in range(2, 4):
            wait = ordering.entry_at[instruction * 4 + position]
            if wait >= 0:
                ordering.see_wait(wait, clock)
        for position in range(2, 4):
            wait = ordering.entry_at[instruction * 4 + position]
            if wait < 0:
                continue
            for claim in range(ordering.first_claim[wait], ordering.first_claim[wait + 1]):
                signal = ordering.claimed(wait, claim)
                if signal >= 0:
                    self._use(self._first_contested + signal, clock)

    def _touch(self, instruction: int, clock: int) -> None:
        if self._accesses is not None:
            self._accesses.perform(instruction, clock)

    def _give(self, gate: int, clock: int) -> None:
        if gate < 0 or not self._users[gate]:
            return
        if self._clock_of[gate] < 0:
            self._clock_of[gate] = self._clocks.copy(clock)
        else:
            self._clocks.join(self._clock_of[gate], clock)

    def _use(self, gate: int, clock: int) -> None:
        if gate < 0:
            return
        if self._clock_of[gate] < 0:
            raise AssertionError("a wait passed before its signal")
        self._clocks.join(clock, self._clock_of[gate])
        self._users[gate] -= 1
        if not self._users[gate]:
            self._clocks.release(self._clock_of[gate])
