"""Branch and bound over the candidates, for the targets and for ever shorter times per token.

Tasks go out in waves of fixed sizes, so the answer does not depend on how many workers there are.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from maiaray.serving.costs.disk_cache import DiskCache
from maiaray.serving.engine.policies import SchedulerConfig
from maiaray.serving.metrics.latencies import Targets
from maiaray.serving.planning.bounds import Ability, Demand, least_latencies, most_rate
from maiaray.serving.planning.space import Candidate
from maiaray.serving.planning.trials import Climb, Look, Trial, miss_of, rung_of

_RUNGS_DOWN = 200
"""Below its bound, a deployment is as good as idle."""
_RUNGS_UP = 28
"""One that holds at its bound may show that to be too low, by up to half."""
_FIRST_GUESS_RUNGS = 8
_FRONT_RUNGS = 3
"""For a point of the front, a smaller gain is not worth the search."""
_TIGHTER = 0.65
_LARGEST_WAVE, _NEAR_MISSES = 8, 3


class Point(NamedTuple):
    candidate: Candidate
    trial: Trial


class Search:
    def __init__(
        self,
        candidates: Sequence[Candidate],
        config: SchedulerConfig,
        demand: Demand,
        run: Callable[[Sequence[Any]], Iterator[tuple[int, Any]]],
        memo: DiskCache,
        show: Callable[[str], None],
    ) -> None:
        """What `run` has answered is kept in the `memo`, from which a search resumes."""
        self._config, self._demand, self._run, self._memo = config, demand, run, memo
        self._show, self._stage = show, "Sizing up layouts"
        self.tried: list[Point] = []
        self._own: dict[Candidate, list[Trial]] = defaultdict(list)
        self._too_small: dict[object, list[tuple[int, int]]] = defaultdict(list)
        """For each kind of pool: how many replicas failed, and at which rung."""
        self.resumed = 0
        singles = list(dict.fromkeys(one for each in candidates for one in self._singles(each)))
        found = dict(zip(singles, self._answers(singles), strict=True))
        self.misfits = [each for each in found.values() if isinstance(each, str)]
        self.pools = {
            candidate: [
                (pool.replicas, Ability(**found[one]))
                for pool, one in zip(candidate.pools, self._singles(candidate), strict=True)
            ]
            for candidate in candidates
            if not any(isinstance(found[one], str) for one in self._singles(candidate))
        }

    def best(self, targets: Targets, confirms: bool) -> Point | None:
        """At the highest rate that holds them, or without `confirms` that passes."""
        tops = {each: top for each in self.pools if (top := self._top(each, targets)) is not None}
        waiting, size, gain = list(tops), 2, 1 if confirms else _FRONT_RUNGS
        while True:
            ceilings = {each: self._ceiling(each, targets) for each in waiting}
            waiting.sort(key=lambda each: -min(tops[each], ceilings[each]))
            best, climbs = self.incumbent(targets, confirms), []
            for each in waiting:
                top, highest = tops[each], min(tops[each] + _RUNGS_UP, ceilings[each])
                lowest = best.trial.rung + gain if best else top - _RUNGS_DOWN
                guess = lowest if best else min(top - _FIRST_GUESS_RUNGS, highest)
                if lowest <= min(top, highest):
                    climbs.append(Climb(each, targets, lowest, guess, highest, True, confirms))
            if not climbs:
                return best
            self._stage = (
                f"Up to {len(climbs):,} deployments left for {targets.tpot_s * 1e3:.3g} ms a token"
            )
            self._try(climbs[:size])
            waiting, size = [each.candidate for each in climbs[size:]], min(2 * size, _LARGEST_WAVE)

    def frontier(self, targets: Targets, tightenings: int) -> list[Point]:
        """Of tokens per chip against tokens per user, among all replays that held the targets."""
        best = self.best(targets, True)
        quicker: list[Point] = []
        while best and best.trial.tpot_s and len(quicker) < tightenings:
            best = self.best(replace(targets, tpot_s=best.trial.tpot_s * _TIGHTER), False)
            quicker += [best] if best else []
        self._confirm(quicker, targets)
        holding = [each for each in self.tried if each.trial.holds(targets)]
        front: list[Point] = []
        for point in sorted(holding, key=_merits, reverse=True):
            if not front or _merits(point)[1] > _merits(front[-1])[1]:
                front.append(point)
        return front

    def nearest(self, targets: Targets) -> Point:
        """For when nothing holds them: the least miss, with next to no load."""

        def least_miss(candidate: Candidate) -> float:
            least = least_latencies(self.pools[candidate], self._config, self._demand)
            return miss_of(least.ttft_s, least.tpot_s, targets)

        self._stage = "Looking for the nearest miss"
        chosen = sorted(self.pools, key=least_miss)[:_NEAR_MISSES]
        self._try([Look(each, (self._top(each, Targets()) or 0) - _RUNGS_DOWN) for each in chosen])
        nearest = min(
            (each for each in self.tried if each.trial.ttft_s is not None),
            key=lambda p: (p.trial.unserved, miss_of(p.trial.ttft_s, p.trial.tpot_s, targets)),
        )
        self._confirm([nearest] * nearest.trial.passes(targets), targets)
        return nearest

    def _confirm(self, points: Sequence[Point], targets: Targets) -> None:
        """Each at its rate, or else at the highest below that holds."""
        self._stage = "Confirming the front"
        rungs = [(each, trial.rung) for each, trial in points if not trial.confirmed]
        self._try([Climb(each, targets, n - _RUNGS_DOWN, n, n, False, True) for each, n in rungs])

    def _ceiling(self, candidate: Candidate, targets: Targets) -> int:
        """Below its failures, and those of a pool like one of its own but no smaller.

        The targets only ever tighten, so a failure stands.
        """
        rungs = [trial.rung for trial in self._own.get(candidate, ()) if not trial.passes(targets)]
        for place, pool in enumerate(candidate.pools):
            failures = self._too_small.get(_kind(candidate, place), ())
            rungs += [rung for replicas, rung in failures if replicas >= pool.replicas]
        return min(rungs, default=sys.maxsize) - 1

    def _top(self, candidate: Candidate, targets: Targets) -> int | None:
        """The highest rung that is not ruled out by its bounds."""
        pools = self.pools[candidate]
        config = replace(self._config, max_batch=candidate.max_batch)
        least = least_latencies(pools, config, self._demand)
        rate = most_rate(pools, config, self._demand, targets)
        if miss_of(least.ttft_s, least.tpot_s, targets) > 1 or rate <= 0:
            return None
        return rung_of(rate)

    def incumbent(self, targets: Targets, confirmed: bool = True) -> Point | None:
        meets = Trial.holds if confirmed else Trial.passes
        points = (each for each in self.tried if meets(each.trial, targets))
        return max(points, key=lambda p: (p.trial.rung, _merits(p)), default=None)

    def _singles(self, candidate: Candidate) -> list[Candidate]:
        singles = map(candidate.single, range(len(candidate.pools)))
        return [replace(each, max_batch=self._config.max_batch) for each in singles]

    def _try(self, tasks: Sequence[Climb | Look]) -> None:
        for task, trials in zip(tasks, self._answers(tasks), strict=True):
            candidate = task.candidate
            for trial in (Trial(*each) for each in trials):
                self.tried.append(Point(candidate, trial))
                self._own[candidate].append(trial)
                if (
                    isinstance(task, Climb)
                    and trial.short_pool >= 0
                    and not trial.passes(task.targets)
                ):
                    failure = candidate.pools[trial.short_pool].replicas, trial.rung
                    self._too_small[_kind(candidate, trial.short_pool)].append(failure)

    def _answers(self, tasks: Sequence[object]) -> list[Any]:
        fresh = [each for each in tasks if repr(each) not in self._memo]
        self.resumed += len(tasks) - len(fresh)
        status = f"{self._stage}. {len(self.tried):,} replays done"
        self._show(status)
        for count, (place, answer) in enumerate(self._run(fresh), 1):
            self._memo.keep(repr(fresh[place]), answer)
            self._show(f"{status}, and {count} of this wave's {len(fresh)} tasks")
        return [self._memo[repr(each)] for each in tasks]


def _kind(candidate: Candidate, place: int) -> object:
    return len(candidate.pools), place, candidate.single(place)


def _merits(point: Point) -> tuple[float, float]:
    return point.trial.tokens_per_s_per_chip or 0, point.trial.tokens_per_s_per_user or 0
