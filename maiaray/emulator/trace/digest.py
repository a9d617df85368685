# cython: overflowcheck=False
# Hashing wraps on purpose.
"""The digest of a run: a sum of record hashes, so it cannot depend on who adds which record."""

_MASK = 0xFFFF_FFFF_FFFF_FFFF
_ODD = 0x9E37_79B9_7F4A_7C15


def _mix(state: int, word: int) -> int:
    state = ((state ^ word) * _ODD) & _MASK
    state = ((state ^ (state >> 32)) * _ODD) & _MASK
    return state ^ (state >> 29)


class Digest:
    def __init__(self) -> None:
        self.total = 0

    def add(self, chip: int, identity: int, what: int, size: int, start: int, end: int) -> None:
        # Three independent hash chains, which the CPU can run in parallel.
        who, task = _mix(chip * _ODD & _MASK, identity), _mix(what * _ODD & _MASK, size)
        when = _mix(start * _ODD & _MASK, end)
        self.total = (self.total + _mix(_mix(who, (task * _ODD + when) & _MASK), _ODD)) & _MASK


def digest_text(totals: list[int]) -> str:
    return f"{sum(totals) % 2**64:016x}"
