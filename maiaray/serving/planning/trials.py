"""A plan's tasks: size up a replica, or find a deployment's highest rate."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from math import ceil, floor, inf, log
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maiaray.errors import InputError, UserCodeError
from maiaray.serving.costs.book import Book
from maiaray.serving.costs.timing import Timing
from maiaray.serving.engine import Conditions, Engine
from maiaray.serving.figures import Prices, figures_of
from maiaray.serving.fleet import Fleet
from maiaray.serving.latencies import Latencies, Targets
from maiaray.serving.loads import at_rate
from maiaray.serving.planning.bounds import Ability, Demand
from maiaray.serving.planning.space import Candidate
from maiaray.serving.requests import NS_PER_S
from maiaray.serving.timeline import run_to_end

STEADY_GROWTH = 0.02

_RUNG = 1.025
_RUNGS_BELOW_THE_TOP = (12, 36)
"""The first guesses. If both fail, the next is whether any rate holds."""


def rate_of(rung: int) -> float:
    """Plans try only these rates."""
    return float(f"{_RUNG**rung:.3g}")


def rung_of(rate: float) -> int:
    return floor(log(rate, _RUNG))


class Trial(NamedTuple):
    """One replay. The figures are None if it was given up, since it could no longer hold."""

    rung: int
    time_s: float
    short_pool: int = -1
    """Of two, the one that was too small for the targets that it missed; or -1."""
    ttft_s: float | None = None
    tpot_s: float | None = None
    """Both at the percentile."""
    tokens_per_s_per_chip: float | None = None
    tokens_per_s_per_user: float | None = None
    tokens_per_s_per_watt: float | None = None
    per_million_tokens: dict[str, float | None] | None = None
    unserved: int = 0
    """Requests that another deployment could have taken."""
    rejected: int = 0
    arriving_share: float = 0
    """Of the run, in which requests without a parent still came."""
    queue_growth: float = 0

    def holds(self, targets: Targets) -> bool:
        steady = targets.ttft_s < inf or self.queue_growth <= STEADY_GROWTH
        return steady and not self.unserved and miss_of(self.ttft_s, self.tpot_s, targets) <= 1


class Climb(NamedTuple):
    candidate: Candidate
    targets: Targets
    lowest: int
    highest: int
    from_the_top: bool
    """Otherwise the lowest most likely fails, and is tried first."""


class Look(NamedTuple):
    """A replay to its end."""

    candidate: Candidate
    rung: int


@dataclass
class Trials:
    fleet_of: Callable[[Candidate], Fleet]
    conditions: Conditions
    burstiness: float | None
    demand: Demand
    percentile: float
    prices: Prices
    folder: Path
    guard: Callable[[], AbstractContextManager[None]] = field(repr=False)
    """For users' policies."""

    @cached_property
    def _book(self) -> Book:
        return Book(self.folder)

    def __call__(self, task: Candidate | Climb | Look) -> Any:
        if isinstance(task, Candidate):
            return self._ability(task)
        with self.guard():
            if isinstance(task, Look):
                return [self.replay(task.candidate, task.rung, Targets())]
            return self._climb(task)

    def _ability(self, candidate: Candidate) -> dict[str, Any] | str:
        """Or why it cannot run."""
        fleet = self.fleet_of(candidate)
        try:
            room = fleet.room("both", self._book.probes)
        except UserCodeError:
            raise
        except InputError as error:
            return str(error)
        site = fleet.model.narrowed(fleet.model.parts[:1], ())
        groups, longest = site.parts[0].layout.members, site.config.max_context
        costs = self._book.steps(site)
        return vars(Ability.of(costs, groups, self.demand, fleet.rules, room.tokens, longest))

    def _climb(self, climb: Climb) -> list[Trial]:
        """A rate that fails is taken to rule out all above it."""
        trials: list[Trial] = []
        holds, fails, stride = climb.lowest - 1, climb.highest + 1, 1
        while fails - holds > 1:
            if not climb.from_the_top:
                rung, stride = min(holds + stride, (holds + fails) // 2), 2 * stride
            elif holds >= climb.lowest:
                rung = (holds + fails) // 2
            elif len(trials) < len(_RUNGS_BELOW_THE_TOP):
                rung = max(climb.highest - _RUNGS_BELOW_THE_TOP[len(trials)], climb.lowest)
            else:
                rung = climb.lowest
            trials.append(self.replay(climb.candidate, rung, climb.targets))
            holds, fails = (rung, fails) if trials[-1].holds(climb.targets) else (holds, rung)
        return trials

    def replay(self, candidate: Candidate, rung: int, targets: Targets) -> Trial:
        fleet, conditions = self.fleet_of(candidate), self.conditions
        timing = Timing(fleet, self._book)
        requests = at_rate(conditions.requests, rate_of(rung), self.burstiness, conditions.seed)
        engine = Engine(fleet, timing.rooms(), timing, replace(conditions, requests=requests))
        allowed = ceil(len(requests) * (1 - self.percentile / 100)) + 1
        engine.ledger.count_misses(targets.ttft_s * NS_PER_S, targets.tpot_s * NS_PER_S)

        def may_hold() -> bool:
            return max(engine.ledger.misses) <= allowed and not engine.ledger.unserved

        samples = run_to_end(engine, lambda: targets == Targets() or may_hold(), sampled=False)
        outline = rung, engine.calendar.now_ns / NS_PER_S, _short_pool(engine)
        if not samples:
            return Trial(*outline)
        latencies, figures = (
            Latencies(engine.ledger),
            figures_of(engine, samples, targets, self.prices),
        )
        ttft_s, tpot_s = (
            float(np.percentile(each, self.percentile)) if len(each) else 0.0
            for each in (latencies.ttft_s, latencies.tpot_s)
        )
        return Trial(
            *outline,
            ttft_s,
            tpot_s,
            figures.tokens_per_s_per_chip,
            figures.tokens_per_s_per_user,
            figures.tokens_per_s_per_watt,
            figures.per_million_tokens,
            engine.ledger.unserved,
            figures.rejected,
            int(requests.arrival_ns[requests.parent < 0].max()) / max(engine.calendar.now_ns, 1),
            latencies.queue_growth(),
        )


def _short_pool(engine: Engine) -> int:
    """Or -1 where that is not plain. A first token may also wait for room to decode."""
    late_firsts, late_others = engine.ledger.misses
    if engine.fleet.roles[0] == "both" or engine.ledger.unserved:
        return -1
    if late_others > late_firsts:
        return 1
    return -1 if engine.handover.held_back or not late_firsts else 0


def miss_of(ttft_s: float | None, tpot_s: float | None, targets: Targets) -> float:
    """The larger of the two, as a multiple of its target."""
    if ttft_s is None or tpot_s is None:
        return inf
    return max(ttft_s / targets.ttft_s, tpot_s / targets.tpot_s)
