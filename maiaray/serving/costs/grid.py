# cython: boundscheck=False, overflowcheck=False
# Every step reads a dozen curves. An index is that of a knot, from a search among the knots.
"""Costs between the shapes that were emulated. A point is emulated when it is first needed."""

from array import array
from collections.abc import Callable, Iterable
from math import nan

Cost = tuple[float, float]
"""Nanoseconds, and the joules of what was done in them. Static power is counted apart."""


class Axis:
    def __init__(self, knots: Iterable[int]) -> None:
        self.knots = array("q", sorted(set(knots)))
        if len(self.knots) < 2:
            raise AssertionError("An axis needs two knots.")
        self._latest = 0

    def below(self, x: float) -> int:
        """The last knot that is not above `x`, short of the very last."""
        # A step is much like the one before it.
        if self.knots[self._latest] <= x < self.knots[self._latest + 1]:
            return self._latest
        low, high = 0, len(self.knots) - 1
        while high - low > 1:
            middle = (low + high) // 2
            if self.knots[middle] <= x:
                low = middle
            else:
                high = middle
        self._latest = low
        return low

    def share(self, low: int, x: float) -> float:
        """Of the way from that knot to the next."""
        return (x - self.knots[low]) / (self.knots[low + 1] - self.knots[low])


class Curve:
    """Straight between its knots, and on beyond the last."""

    def __init__(self, knots: Iterable[int], measure: Callable[[int], Cost]) -> None:
        self._axis = Axis(knots)
        self._measure = measure
        self._times = array("d", [nan] * len(self._axis.knots))
        self._energies = array("d", [nan] * len(self._axis.knots))

    def at(self, x: float) -> Cost:
        low = self._axis.below(x)
        share, high = self._axis.share(low, x), low + 1
        if share <= 0 or share == 1:
            low = high = low + (share == 1)
            share = 0
        if self._times[low] != self._times[low]:
            self._learn(low)
        if self._times[high] != self._times[high]:
            self._learn(high)
        first = self._times[low], self._energies[low]
        return blend(first, (self._times[high], self._energies[high]), share)

    def _learn(self, place: int) -> None:
        self._times[place], self._energies[place] = self._measure(self._axis.knots[place])


class Surface:
    """A curve at each knot of a first axis."""

    def __init__(self, knots: Iterable[int], curve_at: Callable[[int], Curve]) -> None:
        self._axis = Axis(knots)
        self._curves = [curve_at(knot) for knot in self._axis.knots]

    def at(self, x: float, y: float) -> Cost:
        low = self._axis.below(x)
        share = self._axis.share(low, x)
        if share <= 0 or share == 1:
            return self._curves[low + (share == 1)].at(y)
        return blend(self._curves[low].at(y), self._curves[low + 1].at(y), share)


class Stairs:
    """A surface that rises in steps along its first axis, at places that are not known."""

    def __init__(self, curve_at: Callable[[int], Curve], most: int) -> None:
        self._curve_at, self._most = curve_at, most
        self._curves: dict[int, Curve] = {}
        self._widest: Curve | None = None
        """The curve at `most`, which serves most calls."""

    def at(self, x: int, y: float, share: float, beside_ns: float) -> Cost:
        """Halves the span round `x` until its ends are within `share` of the whole time."""
        if x == self._most and self._widest is not None:
            return self._widest.at(y)
        high = self._most
        while (high + 1) // 2 >= x and high > 2:
            high = (high + 1) // 2
        low, upper = max((high + 1) // 2, 2), self._curve(high).at(y)
        if high == self._most:
            self._widest = self._curve(high)
        if high == x:
            return upper
        lower = self._curve(low).at(y)
        while upper[0] - lower[0] > share * (beside_ns + lower[0]):
            middle = (low + high) // 2
            between = self._curve(middle).at(y)
            if middle == x:
                return between
            if middle < x:
                low, lower = middle, between
            else:
                high, upper = middle, between
        return blend(lower, upper, (x - low) / (high - low))

    def _curve(self, x: int) -> Curve:
        curve = self._curves.get(x)
        if curve is None:
            curve = self._curves[x] = self._curve_at(x)
        return curve


def blend(first: Cost, second: Cost, share: float) -> Cost:
    return first[0] + (second[0] - first[0]) * share, first[1] + (second[1] - first[1]) * share


def added(total: Cost, more: Cost, times: float) -> Cost:
    return total[0] + more[0] * times, total[1] + more[1] * times
