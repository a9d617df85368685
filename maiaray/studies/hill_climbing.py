"""Which settings of a kernel to try next."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice, product

Place = tuple[int, ...]
"""For each parameter, which of its values."""

_WAVE_AT_RANDOM = 8


class HillClimber:
    """Tries all if the budget allows. Otherwise it changes one parameter of the best at a time,
    joins the changes that helped, and where none does, goes on from the next best and at random.
    """

    def __init__(
        self,
        axes: Mapping[str, Sequence[object]],
        start: Mapping[str, object],
        budget: int,
        seed: int,
    ) -> None:
        self._axes = {
            name: [*own, *[start[name]] * (start[name] not in own)] for name, own in axes.items()
        }
        self._start = tuple(own.index(start[name]) for name, own in self._axes.items())
        self._counts = [len(own) for own in self._axes.values()]
        self.size, self._budget = math.prod(self._counts), budget
        self._random = random.Random(int(seed))
        self._costs: dict[Place, float] = {}
        self._wave: list[Place] = []
        self._centre = self._start

    def next_wave(self) -> list[dict[str, object]]:
        left = min(self._budget, self.size) - len(self._costs)
        waves = ([p for p in dict.fromkeys(own) if p not in self._costs] for own in self._ideas())
        self._wave = next(filter(None, waves))[:left] if left else []
        return [
            {name: own[at] for (name, own), at in zip(self._axes.items(), place, strict=True)}
            for place in self._wave
        ]

    def learn(self, costs: Sequence[float]) -> None:
        """Of the last wave; infinite for those that were discarded."""
        self._costs |= dict(zip(self._wave, costs, strict=True))

    def _ideas(self) -> Iterator[list[Place]]:
        if self.size <= self._budget:
            yield [self._start, *product(*map(range, self._counts))]
        if self._costs:
            lines = self._lines(self._centre)
            yield [tuple(min(line, key=self._cost)[axis] for axis, line in enumerate(lines))]
        for centre in sorted(self._costs, key=self._cost)[:2] or [self._start]:
            self._centre = centre
            yield [place for line in self._lines(centre) for place in line]
        while True:
            draws = iter(lambda: tuple(map(self._random.randrange, self._counts)), None)
            yield list(islice(draws, _WAVE_AT_RANDOM))

    def _lines(self, centre: Place) -> list[list[Place]]:
        return [
            [centre, *((*centre[:axis], at, *centre[axis + 1 :]) for at in range(count))]
            for axis, count in enumerate(self._counts)
        ]

    def _cost(self, place: Place) -> float:
        return self._costs.get(place, math.inf)
