"""When to look for a period, and skipping the periods that are proved.

One chip's loops give the moments: the partition stops a fixed time after a turn begins, so two
stops find a state that recurs at the same point of its period. All that is decided here changes
only how long a run takes.
"""

from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from heapq import heappop, heappush
from math import lcm
from typing import NamedTuple

import numpy as np

from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.fabric.network import PacketNetwork
from maiaray.emulator.fast_forward import watching
from maiaray.emulator.fast_forward.journal import Period, Rows
from maiaray.emulator.fast_forward.outline import Outline
from maiaray.emulator.fast_forward.pod_state import PodWalk
from maiaray.emulator.fast_forward.proof import prove
from maiaray.emulator.fast_forward.walk import Snapshot, StateDiffersError, StateWalk
from maiaray.emulator.isa.levels import Level
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.emulator.trace.words import RecordChunk


class Costs(NamedTuple):
    """Of looking, in instructions that could be emulated meanwhile."""

    stop: float = 60
    """For each chip."""
    field: float = 0.05
    proof: float = 10_000
    share: float = 0.04
    """Of a loop's work, what may go on snapshots in vain, and as much on comparing."""
    collective: int = 6
    """An instruction of a program that never multiplies, since most of those are messages."""


COSTS = Costs()

_MASK, _LEAST = map(watching.WATCH_WORDS.index, ("mask", "least"))
_SNAPSHOTS_KEPT, _MOST_SNAPSHOT_BYTES, _MOST_JOURNAL_BYTES = 6, 1 << 27, 1 << 26
_MOST_COPIED_BYTES = 1 << 26
_LEAST_STRIDES = 4
"""One before the first snapshot, one to compare, one to skip, and the last."""
_FIELDS_PER_QUEUE = 250


class _Mark(NamedTuple):
    """A snapshot, with the totals of its time."""

    snapshot: Snapshot
    journal_length: int
    moments: list[int]


@dataclass
class _Search:
    """In one run of one loop. Work counts the instructions that were emulated."""

    first_index: int
    first_work: int
    index: int = 0
    recorded_work: int = 0
    spent: float = 0
    has_gained: bool = False
    marks: deque[_Mark] = field(default_factory=lambda: deque(maxlen=_SNAPSHOTS_KEPT))


class FastForward:
    """For one launch, on a partition that has all the chips."""

    def __init__(
        self,
        network: PacketNetwork,
        chips: Mapping[int, Chip],
        outlines: Mapping[int, Outline],
        leader_of: Mapping[int, int],
    ) -> None:
        """`chips` are those that are emulated. `leader_of` names one for each of the rest."""
        self._leader_of = leader_of
        self._network, self._scheduler, plan = network, network.scheduler, network.plan
        self._chips, self._listed, self._outlines = dict(chips), [*chips.values()], dict(outlines)
        # No node is further than this ahead of another.
        self._skew_ps = (
            2 * (plan.direct_ps + plan.rack_ps + plan.pod_ps) * (len(plan.chips) > 1) + 1
        )
        self._edges_ps = sorted(
            edge for each in plan.faults for edge in (each.start_ps, each.end_ps)
        )
        self._fields = _FIELDS_PER_QUEUE * sum(chip.queue_count for chip in self._listed)
        """Of the state. This is a guess until it has been recorded."""
        self._stop_cost = COSTS.stop * (2 + len(self._listed))
        is_collective = plan.leaves_tray and all(each.only_moves for each in outlines.values())
        self._weight = COSTS.collective if is_collective else 1
        self._stride = 1
        if is_collective and len(chips) > 2 * (rack := plan.wiring.rack_chips):
            # A ring's steps recur as its hops do: with each rack, unless one is not full.
            self._stride = len(chips) if len(chips) % rack else rack
        self._stops: list[tuple[int, int, int, int]] = []
        """Each has a time, and a loop with its index and count."""
        self._searches: dict[int, _Search] = {}
        self._rests: dict[int, tuple[int, int]] = {}
        """By loop: how many searches have failed in a row, and the work until which it is left."""
        self._journal: list[Rows] = []
        self._journal_bytes = self._delivered = self._forgotten = 0
        self.held_words = self.skipped = 0
        """The second counts instructions."""
        self.overflow: Iterator[RecordChunk] = iter(())
        """Skipped rows that are too many to hold. They must be taken before the next `resume`."""
        self._retired = [chip.retired for chip in self._listed]
        self._watched = self._pauses = 0
        self._watch(0)

    def resume(self, at_horizon: bool) -> bool:
        """The scheduler has paused. False if the launch is over."""
        scheduler = self._scheduler
        if not at_horizon:
            self._follow_work()
            return True
        if scheduler.next_ps() == NEVER_PS:
            return False
        now_ps, loop, index, count = heappop(self._stops)
        if watching.latest_clock_ps(scheduler) < now_ps:
            self._look(now_ps, loop, index, count)
            scheduler.refresh()
        scheduler.lift_horizon()
        scheduler.stop_before(self._stops[0][0] if self._stops else NEVER_PS)
        return True

    def _follow_work(self) -> None:
        """Watch another chip's loops if this one has had nothing to do for a while."""
        self._pauses += 1
        if self._pauses % len(self._listed) == 0:
            retired = [chip.retired for chip in self._listed]
            done = np.subtract(retired, self._retired)
            # Its searches end with that, so a short wait for a message must not count.
            if not done[self._watched] and done.max() <= COSTS.proof:
                return
            self._retired = retired
            if not done[self._watched]:
                self._watch(int(done.argmax()))

    def deliver(self) -> tuple[bytes, bytes]:
        """The rows of messages and of flows since the last call."""
        self._note(b"")
        fresh, self._delivered = self._journal[self._delivered :], len(self._journal)
        self.held_words = 0
        if self._journal_bytes > _MOST_JOURNAL_BYTES:
            self._searches.clear()
        if not self._searches:
            for at in range(self._forgotten, len(self._journal)):
                self._journal[at] = Rows(self._journal[at].operations, b"", b"")
            self._forgotten, self._journal_bytes = len(self._journal), 0
        return b"".join(each.messages for each in fresh), b"".join(each.flows for each in fresh)

    def end(self) -> None:
        watching.watch_loops(self._listed[self._watched], None)
        self._listed[self._watched].on_turn = None
        rows = b"".join(each.operations for each in self._journal)
        watching.return_operations(self._chips, rows)

    def _watch(self, place: int) -> None:
        watching.watch_loops(self._listed[self._watched], None)
        self._watched, chip = place, self._listed[place]
        self._searches.clear()
        self._rests.clear()
        self._stops.clear()
        self._scheduler.lift_horizon()
        self._outline = outline = self._outlines[chip.chip]
        shape = len(Level), outline.program.registers, len(watching.WATCH_WORDS)
        self._watches = np.zeros(shape, np.int64)
        self._watches[..., _LEAST] = NEVER_PS
        levels = [each.level for each in outline.executable.places]
        self._units = [self._weight * len(self._listed) * levels.count(level) for level in Level]
        worth = COSTS.proof + 10 * COSTS.field * self._fields
        for loop, level in outline.finest.items():
            self._watches[level, loop, _LEAST] = worth / max(self._units[level], 1)
        chip.on_turn = self._on_turn
        watching.watch_loops(chip, self._watches)

    def _on_turn(self, loop: int, index: int, count: int, weight: int) -> None:
        level = self._outline.finest[loop]
        watch = self._watches[level, loop]
        work = weight * self._units[level]
        if lcm(watch[_MASK] + 1, self._stride) * work * COSTS.share < self._stop_cost:
            watch[_MASK] = 2 * watch[_MASK] + 1
            return
        if index % self._stride or count < _LEAST_STRIDES * self._stride:
            return
        if loop not in self._searches and self._work() < self._rests.get(loop, (0, 0))[1]:
            return
        time_ps = self._listed[self._watched].events.now_ps + self._skew_ps
        heappush(self._stops, (time_ps, loop, index, count))
        self._scheduler.stop_before(time_ps)

    def _look(self, now_ps: int, loop: int, index: int, count: int) -> None:
        work = self._work()
        search = self._search(loop, index, work)
        for mark in reversed(search.marks):
            if self._skip(now_ps, mark, search):
                self._searches[loop] = _Search(index, work, index, has_gained=True)
                return
        record_cost, done = COSTS.field * self._fields, work - search.first_work
        whole = done * count / max(index - search.first_index, 1)
        allowed = max(COSTS.share * whole, 4 * record_cost + 8 * self._stop_cost)
        affordable = (allowed - search.spent) / (record_cost + 1)
        # Snapshots grow rarer, to last for half the loop, and so that long periods come to fit.
        growth = max((whole / 2 / (done + 1)) ** (1 / max(affordable, 1)) - 1, 0.25)
        gap = max(2 * record_cost, done * growth / (1 + growth) * (len(search.marks) > 1))
        if not search.marks or (affordable >= 1 and work - search.recorded_work >= gap):
            self._record(now_ps, search)
            search.recorded_work = work
        elif search.spent > 2 * allowed:
            self._watches[self._outline.finest[loop], loop, _MASK] = -1

    def _work(self) -> int:
        return self._weight * (watching.total_retired(self._listed) - self.skipped)

    def _search(self, loop: int, index: int, work: int) -> _Search:
        """Ends those of the loops that have ended."""
        for other, search in list(self._searches.items()):
            if other not in self._outline.loops[loop].loops and not (
                other == loop and index > search.index
            ):
                del self._searches[other]
                self._watches[self._outline.finest[other], other, _MASK] = 0
                # A loop may fail only for a while, such as until some messages have come.
                streak = 0 if search.has_gained else self._rests.get(other, (0, 0))[0] + 1
                rest = (work - search.first_work) * streak
                self._rests[other] = streak, work + rest
        search = self._searches.setdefault(loop, _Search(index, work))
        search.index = index
        search.spent += self._stop_cost
        return search

    def _record(self, now_ps: int, search: _Search) -> None:
        walk = StateWalk(now_ps, self._fields + self._fields // 8)
        PodWalk(walk, self._network).visit(self._listed, self._outlines)
        self._note(watching.take_operations(self._listed))
        moments = self._network.recorder.digest.moments()
        search.marks.append(_Mark(walk.snapshot(), len(self._journal), moments))
        while len(search.marks) > 1 and len(search.marks) * 8 * walk.visited > _MOST_SNAPSHOT_BYTES:
            search.marks.popleft()
        self._fields = walk.visited
        search.spent += COSTS.field * walk.visited

    def _skip(self, now_ps: int, mark: _Mark, search: _Search) -> bool:
        walk = StateWalk(now_ps, mark.snapshot)
        seen = PodWalk(walk, self._network)
        try:
            if not walk.period_ps:
                return False
            seen.visit(self._listed, self._outlines)
        except StateDiffersError:
            return False
        finally:
            search.spent += COSTS.field * walk.visited
        # Whatever moves must stay short of the first thing that does not.
        edge_ps = next((each for each in self._edges_ps if each > mark.snapshot.now_ps), NEVER_PS)
        room = (min(edge_ps, walk.still_ps) - 1 - walk.latest_ps) // walk.period_ps
        self._note(watching.take_operations(self._listed))
        rows = Rows(*map(b"".join, zip(*self._journal[mark.journal_length :], strict=True)))
        copies = max(_MOST_COPIED_BYTES // (len(rows.messages) + len(rows.flows) + 1), 1)
        most = min(walk.most_periods, room) if seen.chips.progress else 0
        # While chips share, all rows are held back.
        most = min(most, copies) if self._leader_of else most
        if most < 1:
            return False
        search.spent += COSTS.proof
        if not (periods := prove(seen.chips, self._chips, self._outlines, self._leader_of, most)):
            return False
        steps = seen.chips.operation_steps, seen.chips.identity_steps
        period = Period(rows, walk.period_ps, self._outlines, self._leader_of, *steps)
        if periods > copies:
            self._append(Rows(period.operations(periods), b"", b""))
            self.overflow = period.chunks(periods)
            # The journal now has a gap, so no period may span it.
            self._searches.clear()
        else:
            self._append(period.repeated(periods))
        self._network.recorder.digest.repeat(mark.moments, periods, walk.period_ps)
        self.skipped -= watching.total_retired(self._listed)
        advancing = PodWalk(StateWalk(now_ps, mark.snapshot, periods), self._network)
        advancing.visit(self._listed, self._outlines)
        self.skipped += watching.total_retired(self._listed)
        self._stops.clear()
        return True

    def _note(self, operations: bytes) -> None:
        recorder = self._network.recorder
        self._append(Rows(operations, recorder.messages.drain(), recorder.flows.drain()))

    def _append(self, rows: Rows) -> None:
        self._journal.append(rows)
        self.held_words += (len(rows.messages) + len(rows.flows)) // 8
        self._journal_bytes += len(rows.messages) + len(rows.flows)
