"""For how many more periods a loop's turns cannot differ from those of the period just seen."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.fast_forward.chip_state import ChipWalk, Progress
from maiaray.emulator.fast_forward.growth import Periods, Scope, UnprovedError
from maiaray.emulator.fast_forward.outline import Body, Outline, Row
from maiaray.emulator.isa.expr import Int
from maiaray.emulator.isa.levels import RANK_REGISTER, Level
from maiaray.emulator.isa.program import Instruction, Wait

Condition = tuple[Row, Callable[[Periods], bool]]
"""It must hold wherever that instruction may be issued."""


def prove(
    seen: ChipWalk,
    chips: Mapping[int, Chip],
    outlines: Mapping[int, Outline],
    leader_of: Mapping[int, int],
    most: int,
) -> int:
    """Up to `most` periods. Adds the operations of the loops' bodies to `seen.operation_steps`."""
    alike: dict[tuple[object, ...], list[Progress]] = defaultdict(list)
    for each in seen.progress:
        index_and_count = each.registers[8 * each.loop : 8 * each.loop + 16]
        alike[outlines[each.chip], each.level, each.loop, each.turns, index_and_count].append(each)
    proofs = [
        _LoopProof(own, outlines[own[0].chip], chips, leader_of, seen) for own in alike.values()
    ]
    for proof in proofs:
        most = most and proof.most_periods(most)
    for proof in proofs * bool(most):
        for label, step in proof.operation_steps(most):
            if any(seen.operation_steps.setdefault((n, label), step) != step for n in proof.ranks):
                return 0
    return most


class _LoopProof:
    """For the control processors that are at the same turn of one loop."""

    def __init__(
        self,
        progress: Sequence[Progress],
        outline: Outline,
        chips: Mapping[int, Chip],
        leader_of: Mapping[int, int],
        seen: ChipWalk,
    ) -> None:
        _, level, loop, turns, _ = progress[0]
        self.ranks = sorted({each.chip for each in progress})
        self._outline, self._chips = outline, chips
        self._body: Body = outline.body(level, loop)
        self._semaphore_steps = np.array([seen.semaphore_steps[rank] for rank in self.ranks])
        registers = np.frombuffer(b"".join(each.registers for each in progress), np.int64)
        registers = registers.reshape(len(progress), -1)
        lows, highs = registers.min(0).tolist(), registers.max(0).tolist()
        # A follower's peers must not change either.
        ranks = self.ranks + [rank for rank, leader in leader_of.items() if leader in self.ranks]
        lows[RANK_REGISTER], highs[RANK_REGISTER] = min(ranks), max(ranks)
        inside = self._body.counts, self._body.loads, outline.ring_registers
        scope = Scope(loop, lows[loop] - turns, turns, lows, highs, *inside, self._tables)
        self._periods = cache(partial(Periods, scope))

    def most_periods(self, most: int) -> int:
        for condition in self._conditions():
            fails = partial(self._fails, condition)
            if fails(most):
                # Mostly it is the last turn that differs.
                is_last = most == 1 or not fails(most - 1)
                most = most - 1 if is_last else bisect_left(range(1, most - 1), True, key=fails)
                if not most:
                    break
        return most

    def operation_steps(self, count: int) -> Iterator[tuple[int, int]]:
        periods = self._periods(count)
        for row in self._body.operations:
            if self._may_issue(row, periods):
                step = periods.of(row.instruction.occurrence).step
                assert step is not None
                yield row.instruction.label, step

    def _conditions(self) -> Iterator[Condition]:
        body = self._body
        for row in body.binding:
            yield row, lambda _: False
        for row, value in body.timing:
            yield row, partial(_is_steady, value)
        for row in body.varied_loads:
            yield row, partial(_loads_the_same, row.instruction)
        for row in body.operations:
            yield row, partial(_is_linear, row.instruction.occurrence)
        for row, wait in body.waits:
            yield row, partial(self._keeps_pace, wait)

    def _fails(self, condition: Condition, count: int) -> bool:
        (row, holds), periods = condition, self._periods(count)
        try:
            if holds(periods):
                return False
        except UnprovedError:
            pass
        return self._may_issue(row, periods)

    def _may_issue(self, row: Row, periods: Periods) -> bool:
        counts = self._body.counts
        try:
            return all(
                periods.bounds(periods.of(counts[n]))[1] > 0 for n in row.loops if n in counts
            )
        except UnprovedError:
            return True

    def _keeps_pace(self, wait: Wait, periods: Periods) -> bool:
        """Whether its threshold grows just as every semaphore does that it may wait for."""
        outline = self._outline
        first, end = outline.executable.first_semaphores[wait.semaphores : wait.semaphores + 2]
        steps, step = self._semaphore_steps[:, first:end], periods.of(wait.threshold).step
        if (steps != step).any():
            per_unit = outline.program.semaphores[wait.semaphores].count_per_unit
            least, most = periods.bounds(periods.of(wait.unit * per_unit + wait.element))
            return bool((steps[:, max(least, 0) : most + 1] == step).all())
        return True

    def _tables(self, load: Instruction) -> Any:
        buffer = self._outline.program.buffers[load.inputs[0].buffer]
        if buffer.level != Level.DEVICE or load.inputs[0].format.storage != np.int32:
            return None
        memories = [self._chips[rank].datapath.memory for rank in self.ranks]
        whole = buffer.size_bytes // 4 * 4
        return np.array([each.content(buffer.name)[:whole].view(np.int32) for each in memories])


def _is_steady(value: Int, periods: Periods) -> bool:
    return periods.of(value).step == 0


def _is_linear(value: Int, periods: Periods) -> bool:
    return periods.of(value).step is not None


def _loads_the_same(load: Instruction, periods: Periods) -> bool:
    return periods.loaded(load).step == 0
