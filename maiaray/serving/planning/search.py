"""Branch and bound over the candidates, for the targets and for ever shorter times per token.

Tasks go out in waves of fixed sizes, so the answer does not depend on how many workers there are.
"""

import sys
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from maiaray.serving.costs.disk_cache import DiskCache
from maiaray.serving.engine.policies import SchedulerConfig
from maiaray.serving.metrics.latencies import Targets
from maiaray.serving.planning.bounds import (
    Ability,
    Demand,
    Pools,
    least_latencies,
    likely_rate,
    most_rate,
)
from maiaray.serving.planning.space import Candidate
from maiaray.serving.planning.trials import Climb, Look, SizeUp, Trial, miss_of, rung_of

_RUNGS_DOWN = 200
"""Below its bound, a deployment is as good as idle."""
_RUNGS_UP = 28
"""One that holds at its bound may show that to be too low, by up to half."""
_UNEVEN_RUNGS = 4
"""About what uneven arrivals take from a likely rate."""
_UNLIKELY_RUNGS = 3
"""So far above its likely rate, a deployment mostly fails."""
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
        memo: DiskCache,
    ) -> None:
        """What a task has answered is kept in the `memo`, from which a search resumes."""
        self._config, self._demand, self._memo = config, demand, memo
        self.tried: list[Point] = []
        self.resumed = 0
        self.misfits: dict[Candidate, str] = {}
        """Those that cannot run, and why."""
        self._singles = {each: self._singles_of(each) for each in candidates}
        self._abilities: dict[Candidate, Ability] = {}
        self._rough: set[Candidate] = set()
        self._own: dict[Candidate, list[Trial]] = defaultdict(list)
        self._failures: dict[object, list[Point]] = defaultdict(list)
        """By the kinds of deployment that they may rule out."""

    def begin(
        self, run: Callable[[Sequence[Any]], Iterator[tuple[int, Any]]], show: Callable[[str], None]
    ) -> None:
        """Sizes up every layout roughly, which is enough to rule many out."""
        self._run, self._show, self._stage = run, show, "Sizing up layouts"
        singles = list(dict.fromkeys(one for own in self._singles.values() for one in own))
        misfits = self._size_up(singles, True)
        for candidate, own in list(self._singles.items()):
            if reasons := [misfits[one] for one in own if one in misfits]:
                self.misfits[candidate] = reasons[-1]
                del self._singles[candidate]

    def best(self, targets: Targets, confirms: bool) -> Point | None:
        """At the highest rate that holds them, or without `confirms` that passes."""
        outlooks = {each: self._outlook(each, targets) for each in self._singles}
        size, gain = 1, 1 if confirms else _FRONT_RUNGS
        while True:
            best, climbs = self.incumbent(targets, confirms), []
            for each, (top, likely) in outlooks.items():
                if (
                    top is None
                    or (lowest := best.trial.rung + gain if best else top - _RUNGS_DOWN) > top
                ):
                    continue
                if lowest <= (highest := min(top + _RUNGS_UP, self._ceiling(each, targets))):
                    guess = max(min(likely, top, highest), lowest)
                    unlikely = likely + _UNLIKELY_RUNGS <= lowest
                    climbs.append(Climb(each, targets, lowest, guess, highest, False, (), unlikely))
            if not climbs:
                return best
            self._stage = (
                f"Up to {len(climbs):,} deployments left for {targets.tpot_s * 1e3:.3g} ms a token"
            )
            outlooks = {each.candidate: outlooks[each.candidate] for each in climbs}
            climbs.sort(key=lambda c: (-c.guess, -c.candidate.max_batch, -outlooks[c.candidate][1]))
            wave = _unlike(climbs, size)
            singles = dict.fromkeys(one for each in wave for one in self._singles[each.candidate])
            if rough := [each for each in singles if each in self._rough]:
                self._size_up(rough, False)
                for each in outlooks:
                    if any(one in rough for one in self._singles[each]):
                        outlooks[each] = self._outlook(each, targets)
                continue
            self._screen(wave, confirms)
            for climb in wave:
                del outlooks[climb.candidate]
            size = min(2 * size, _LARGEST_WAVE)

    def explore(self, targets: Targets, tightenings: int) -> None:
        """Finds the best, and points for the front."""
        best = self.best(targets, True)
        quicker: list[Point] = []
        while best and best.trial.tpot_s and len(quicker) < tightenings:
            best = self.best(replace(targets, tpot_s=best.trial.tpot_s * _TIGHTER), False)
            quicker += [best] if best else []
        self._confirm(quicker, targets)

    def front(self, targets: Targets) -> list[Point]:
        """Of tokens per chip against tokens per user, among all replays that held the targets."""
        holding = [each for each in self.tried if each.trial.holds(targets)]
        front: list[Point] = []
        for point in sorted(holding, key=_merits, reverse=True):
            if not front or _merits(point)[1] > _merits(front[-1])[1]:
                front.append(point)
        return front

    def nearest(self, targets: Targets) -> Point:
        """For when nothing holds them: the least miss, with next to no load."""

        def least_miss(candidate: Candidate) -> float:
            least = least_latencies(self._pools(candidate), self._config, self._demand)
            return miss_of(least.ttft_s, least.tpot_s, targets)

        self._stage = "Looking for the nearest miss"
        self._size_up([each for each in self._abilities if each in self._rough], False)
        chosen = sorted(self._singles, key=least_miss)[:_NEAR_MISSES]
        self._try([Look(c, (self._outlook(c, Targets())[0] or 0) - _RUNGS_DOWN) for c in chosen])
        nearest = min(
            (each for each in self.tried if each.trial.ttft_s is not None),
            key=lambda p: (p.trial.unserved, miss_of(p.trial.ttft_s, p.trial.tpot_s, targets)),
        )
        self._confirm([nearest] * nearest.trial.passes(targets), targets)
        return nearest

    def incumbent(self, targets: Targets, confirmed: bool = True) -> Point | None:
        points = (
            Point(each, trial)
            for each, trial in self.tried
            if trial.holds(targets)
            or (
                not confirmed
                and trial.passes(targets)
                and not self._is_refuted(each, trial, targets)
            )
        )
        return max(points, key=lambda p: (p.trial.rung, _merits(p)), default=None)

    def _is_refuted(self, candidate: Candidate, trial: Trial, targets: Targets) -> bool:
        return any(t.rung <= trial.rung and not t.passes(targets) for t in self._own[candidate])

    def _screen(self, wave: Sequence[Climb], confirms: bool) -> None:
        """The leader is confirmed first, and then only those that could still beat it."""
        leaders = []
        for climb, trials in zip(wave, self._try(wave), strict=True):
            if confirms and (rungs := [t.rung for t in trials if t.passes(climb.targets)]):
                leaders.append(
                    climb._replace(guess=max(rungs), confirms=True, earlier=trials, unlikely=False)
                )
        for climb in sorted(leaders, key=lambda each: -each.guess):
            best = self.incumbent(climb.targets)
            # One that its screening has already confirmed may yet hold a higher rate.
            gain = best is not None and best.candidate != climb.candidate
            lowest = max(best.trial.rung + gain, climb.lowest) if best else climb.lowest
            if lowest <= climb.guess:
                self._try([climb._replace(lowest=lowest)])

    def _confirm(self, points: Sequence[Point], targets: Targets) -> None:
        """Each at its rate, or else at the highest below that holds."""
        self._stage = "Confirming the front"
        self._try(
            [
                Climb(each, targets, t.rung - _RUNGS_DOWN, t.rung, t.rung, True, (t,))
                for each, t in points
                if not t.confirmed
            ]
        )

    def _ceiling(self, candidate: Candidate, targets: Targets) -> int:
        """Below its failures, and those of others that it would have shared.

        The targets only ever tighten, so a failure stands.
        """
        rungs = [trial.rung for trial in self._own.get(candidate, ()) if not trial.passes(targets)]
        for place, pool in enumerate(candidate.pools):
            failures = self._failures.get(_kind(candidate, place), ())
            rungs += [t.rung for each, t in failures if each.pools[place].replicas >= pool.replicas]
        for each, trial in self._failures.get(_kind(candidate, None), ()):
            if (trial.most_batch or 0) <= candidate.max_batch < each.max_batch:
                rungs.append(trial.rung)
        return min(rungs, default=sys.maxsize) - 1

    def _outlook(self, candidate: Candidate, targets: Targets) -> tuple[int | None, int]:
        """The highest rung that is not ruled out by its bounds, and its likely one."""
        pools, demand = self._pools(candidate), self._demand
        config = replace(
            self._config, max_batch=candidate.max_batch, chunk_tokens=candidate.chunk_tokens
        )
        least = least_latencies(pools, config, demand)
        rate = most_rate(pools, config, demand, targets)
        if miss_of(least.ttft_s, least.tpot_s, targets) > 1 or rate <= 0:
            return None, 0
        return rung_of(rate), rung_of(likely_rate(pools, config, demand, targets)) - _UNEVEN_RUNGS

    def _pools(self, candidate: Candidate) -> Pools:
        pairs = zip(candidate.pools, self._singles[candidate], strict=True)
        return [(pool.replicas, self._abilities[one]) for pool, one in pairs]

    def _singles_of(self, candidate: Candidate) -> list[Candidate]:
        singles = map(candidate.single, range(len(candidate.pools)))
        return [replace(each, max_batch=self._config.max_batch) for each in singles]

    def _size_up(self, singles: Sequence[Candidate], rough: bool) -> dict[Candidate, str]:
        """Gives those that cannot run, and why."""
        tasks = [SizeUp(each, rough) for each in singles]
        found = dict(zip(singles, self._answers(tasks), strict=True))
        self._abilities |= {one: Ability(**a) for one, a in found.items() if not isinstance(a, str)}
        self._rough = self._rough | {*singles} if rough else self._rough - {*singles}
        return {one: each for one, each in found.items() if isinstance(each, str)}

    def _try(self, tasks: Sequence[Climb | Look]) -> list[tuple[Trial, ...]]:
        try:
            self._answers(tasks)
        finally:
            # After an interrupt too, for what has been found so far.
            found = [self._note(each) for each in tasks if repr(each) in self._memo]
        return found

    def _note(self, task: Climb | Look) -> tuple[Trial, ...]:
        candidate, trials = task.candidate, tuple(Trial(*each) for each in self._memo[repr(task)])
        self.tried += [Point(candidate, each) for each in trials]
        self._own[candidate] += trials
        if isinstance(task, Look):
            return trials
        # A short replay may have failed by chance below a rate that a long one then held.
        held = max((t.rung for t in trials if t.holds(task.targets)), default=-sys.maxsize)
        for trial in (*task.earlier, *trials):
            point = Point(candidate, trial)
            if trial.passes(task.targets):
                continue
            kinds = [_kind(candidate, trial.short_pool)] * (trial.short_pool >= 0)
            kinds += [_kind(candidate, None)] * (trial.most_batch is not None)
            for kind in kinds:
                others = [each for each in self._failures[kind] if each != point]
                self._failures[kind] = others + [point] * (trial.rung > held)
            if trial.rung <= held:
                self._own[candidate].remove(trial)
        return trials

    def _answers(self, tasks: Sequence[object]) -> list[Any]:
        fresh = [each for each in tasks if repr(each) not in self._memo]
        self.resumed += len(tasks) - len(fresh)
        status = f"{self._stage}. {len(self.tried):,} replays done"
        self._show(status)
        for count, (place, answer) in enumerate(self._run(fresh), 1):
            self._memo.keep(repr(fresh[place]), answer)
            self._show(f"{status}, and {count} of this wave's {len(fresh)} tasks")
        return [self._memo[repr(each)] for each in tasks]


def _unlike(climbs: Sequence[Climb], most: int) -> list[Climb]:
    """The first of each family, since its failure may rule out the others."""
    firsts: dict[object, Climb] = {}
    for climb in climbs:
        each = climb.candidate
        layouts = [(pool.tp, pool.pp, pool.ep) for pool in each.pools]
        firsts.setdefault((each.formats, each.chunk_tokens, *layouts), climb)
    return list(firsts.values())[:most]


@lru_cache(1 << 14)
def _kind(candidate: Candidate, place: int | None) -> object:
    """Of that pool with any number of replicas, or without a `place` of all but the batch limit."""
    if place is None:
        return replace(candidate, max_batch=0)
    return len(candidate.pools), place, candidate.single(place)


def _merits(point: Point) -> tuple[float, float]:
    return point.trial.tokens_per_s_per_chip or 0, point.trial.tokens_per_s_per_user or 0
