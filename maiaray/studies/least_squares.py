"""Least squares within bounds, for a function that takes seconds or minutes to evaluate."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

Vector = NDArray[np.float64]
Residuals = Callable[[Sequence[Vector]], list[Vector]]
"""For several points at once, so that they can be emulated side by side."""

_PROBE = 0.06
"""Of a range. Schedules change in jumps, which a smaller step would take for the slope."""
_OUTLIER = 0.1
"""Errors beyond this count by their size and not their square, as measurements have noise."""
_DAMPING = 0.02
"""Keeps a parameter where it is if the measurements say nothing of it."""
_ROUNDS, _LEAST_GAIN = 4, 0.02


def fit(residuals: Residuals, start: Vector) -> Vector:
    """Gauss-Newton in the unit cube. It never returns a worse point than `start`."""
    point, (errors,) = start, residuals([start])
    for _ in range(_ROUNDS):
        steps = np.where(point + _PROBE <= 1, _PROBE, -_PROBE)
        probed = residuals(list(point + np.diag(steps)))
        slopes = (np.array(probed) - errors).T / steps
        whole = _best_step(slopes, errors, point)
        tried = [point + whole, point + whole / 2]
        found = residuals(tried)
        best, before = min(range(len(tried)), key=lambda at: _loss(found[at])), _loss(errors)
        if _loss(found[best]) < before:
            point, errors = tried[best], found[best]
        if _loss(errors) >= before * (1 - _LEAST_GAIN):
            break
    return point


def _loss(errors: Vector) -> float:
    return float((np.hypot(1, errors / _OUTLIER) - 1).sum())


def _best_step(slopes: Vector, errors: Vector, point: Vector) -> Vector:
    from scipy.optimize import least_squares

    def linear(target: Vector) -> Vector:
        return np.concatenate([errors + slopes @ (target - point), _DAMPING * (target - point)])

    # The solver cannot leave a start that lies on a bound.
    inside = point.clip(0.01, 0.99)
    found = least_squares(linear, inside, bounds=(0, 1), loss="soft_l1", f_scale=_OUTLIER)
    step: Vector = found.x - point
    return step
