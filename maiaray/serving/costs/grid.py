"""Costs between the shapes that were emulated. A point is emulated when it is first needed."""

from array import array
from collections.abc import Callable, Iterable
from math import nan

Cost = tuple[float, float]
"""Nanoseconds, and the joules of what was done in them. Static power is counted apart."""


class Curve:
    """Straight between its knots, and on beyond the last."""

    def __init__(self, knots: Iterable[int], measure: Callable[[int], Cost]) -> None:
        self._knots = array("q", sorted(set(knots)))
        self._measure = measure
        self._times = array("d", [nan] * len(self._knots))
        self._energies = array("d", [nan] * len(self._knots))

    def at(self, x: float) -> Cost:
        low = below(self._knots, x)
        share = (x - self._knots[low]) / (self._knots[low + 1] - self._knots[low])
        if share <= 0 or share == 1:
            return self._point(low + (share == 1))
        return blend(self._point(low), self._point(low + 1), share)

    def _point(self, place: int) -> Cost:
        if self._times[place] != self._times[place]:
            self._times[place], self._energies[place] = self._measure(self._knots[place])
        return self._times[place], self._energies[place]


class Surface:
    """A curve at each knot of a first axis."""

    def __init__(self, knots: Iterable[int], curve_at: Callable[[int], Curve]) -> None:
        self._knots = array("q", sorted(set(knots)))
        self._curves = [curve_at(knot) for knot in self._knots]

    def at(self, x: float, y: float) -> Cost:
        low = below(self._knots, x)
        share = (x - self._knots[low]) / (self._knots[low + 1] - self._knots[low])
        if share <= 0 or share == 1:
            return self._curves[low + (share == 1)].at(y)
        return blend(self._curves[low].at(y), self._curves[low + 1].at(y), share)


class Stairs:
    """A surface that rises in steps along its first axis, at places that are not known."""

    def __init__(self, curve_at: Callable[[int], Curve], most: int) -> None:
        self._curve_at, self._most = curve_at, most
        self._curves: dict[int, Curve] = {}

    def at(self, x: int, y: float, share: float, beside_ns: float) -> Cost:
        """Halves the span round `x` until its ends are within `share` of the whole time."""
        high = self._most
        while (high + 1) // 2 >= x and high > 2:
            high = (high + 1) // 2
        low, upper = max((high + 1) // 2, 2), self._curve(high).at(y)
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
        if x not in self._curves:
            self._curves[x] = self._curve_at(x)
        return self._curves[x]


def blend(first: Cost, second: Cost, share: float) -> Cost:
    return first[0] + (second[0] - first[0]) * share, first[1] + (second[1] - first[1]) * share


def added(total: Cost, more: Cost, times: float) -> Cost:
    return total[0] + more[0] * times, total[1] + more[1] * times


def below(knots: "array[int]", x: float) -> int:
    """The last knot that is not above `x`, short of the very last."""
    low, high = 0, len(knots) - 1
    while high - low > 1:
        middle = (low + high) // 2
        if knots[middle] <= x:
            low = middle
        else:
            high = middle
    return low
