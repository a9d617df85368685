# cython: overflowcheck=False
# Hashing wraps on purpose.
"""The digest of a run: a sum over its records, so it cannot depend on who adds which record.

A record's term is a hash of what happened times a cubic in when it ended, modulo 2^64. The sum for
records that repeat at even intervals then has a closed form.
"""

from collections.abc import Sequence
from math import comb

_MASK = 0xFFFF_FFFF_FFFF_FFFF
_ODD = 0x9E37_79B9_7F4A_7C15


def _mix(state: int, word: int) -> int:
    state = ((state ^ word) * _ODD) & _MASK
    state = ((state ^ (state >> 32)) * _ODD) & _MASK
    return state ^ (state >> 29)


def chip_weight(chip: int) -> int:
    """A factor of its terms, so that one chip's records can count for several."""
    return _mix(_ODD, chip) | 1


class Digest:
    _moments: list[int]
    """The sums of each hash times its record's end to the powers 0 to 3."""

    @property
    def total(self) -> int:
        total = 0
        for power in range(4):
            total = (total + self._moments[power] * (_mix(_ODD, power) | 1)) & _MASK
        return total

    def add(self, weight: int, unit: int, what: int, size: int, start: int, end: int) -> None:
        # Two independent hash chains, which the CPU can run in parallel.
        who, task = _mix(what * _ODD & _MASK, unit), _mix(size * _ODD & _MASK, end - start)
        term = (weight * (_mix(who, task) | 1)) & _MASK
        for power in range(4):
            self._moments[power] = (self._moments[power] + term) & _MASK
            term = (term * end) & _MASK

    def moments(self) -> list[int]:
        return [self._moments[power] for power in range(4)]

    def repeat(self, earlier: Sequence[int], periods: int, period_ps: int) -> None:
        """Add the records since the `earlier` moments so many times, each a period later."""
        own = [now - then for now, then in zip(self.moments(), earlier, strict=True)]
        # The sums of k^0 to k^3, for k from 1 to `periods`.
        linear = periods * (periods + 1) // 2
        sums = periods, linear, linear * (2 * periods + 1) // 3, linear * linear
        totals = self.moments()
        for power in range(4):
            for shifted in range(power + 1):
                share = comb(power, shifted) * pow(period_ps, shifted, 1 << 64) * sums[shifted]
                totals[power] += share * own[power - shifted]
            self._moments[power] = totals[power] % (1 << 64)


def digest_text(totals: list[int]) -> str:
    return f"{sum(totals) % 2**64:016x}"
