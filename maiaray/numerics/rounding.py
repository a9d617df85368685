"""Rounding to a grid of values, once, whatever the type of the input.

Overflow and NaN are ordinary inputs here, so callers turn NumPy's warnings off.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Random = np.random.Generator | None

_FLOAT64_BITS = np.finfo(np.float64).nmant + 1


def as_floats(values: Array) -> Array:
    """Floats of at least 32 bits that round to every format as the values themselves do."""
    if np.can_cast(values.dtype, np.float32):
        return values.astype(np.float32, copy=False)
    if values.dtype.kind == "f":
        return values
    if values.dtype.itemsize == 8:
        # Float64 cannot hold these. A sticky bit remembers that a value lay beside a tie.
        lost = (1 << (64 - _FLOAT64_BITS)) - 1
        sticky = (values | ((values & lost) + lost)) & ~values.dtype.type(lost)
        large = (values >= 1 << _FLOAT64_BITS) | (values <= -1 << _FLOAT64_BITS)
        values = np.where(large, sticky, values)
    return values.astype(np.float64)


def to_whole(floats: Array, random: Random) -> Array:
    """The nearest whole numbers, ties to even; or either neighbour, the nearer more often."""
    if random is None:
        nearest: Array = np.rint(floats)
        return nearest
    # The fraction of a magnitude is exact; that of a small negative number is not.
    magnitudes = np.abs(floats)
    below = np.floor(magnitudes)
    drawn: Array = np.copysign(below + (random.random(floats.shape) < magnitudes - below), floats)
    return drawn


def to_integers(values: Array, dtype: np.dtype[Any], saturate: bool, random: Random) -> Array:
    """Values clamped to the range of `dtype`, or wrapped into it. NaN becomes zero."""
    limits = np.iinfo(dtype)
    if values.dtype.kind in "iu":
        if saturate:
            own = np.iinfo(values.dtype)
            values = values.clip(max(limits.min, own.min), min(limits.max, own.max))
        return values.astype(dtype)
    whole = to_whole(as_floats(values), random)
    # Float32 cannot hold the limits of the 32-bit integers.
    whole = whole.astype(np.promote_types(whole.dtype, dtype), copy=False)
    bounded = whole.clip(limits.min, limits.max)
    bounded[np.isnan(whole)] = 0
    if saturate:
        return bounded.astype(dtype)
    wrapped = np.where(np.isfinite(whole), np.fmod(whole, 2.0**limits.bits), bounded)
    return wrapped.astype(np.int64).astype(dtype)
