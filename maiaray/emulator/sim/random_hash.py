# cython: overflowcheck=False
# Hashing wraps on purpose.
"""Randomness without state: a draw is a hash of who draws and of how often they have."""

_MASK = 0xFFFF_FFFF_FFFF_FFFF
_ODD = 0xD6E8_FEB8_6659_FD93


def scramble(stream: int, draw: int) -> int:
    """Evenly spread from 0 to 2**62."""
    state = ((stream + 1) * _ODD) & _MASK
    state = (((state ^ (state >> 32)) + draw) * _ODD) & _MASK
    state = ((state ^ (state >> 32)) * _ODD) & _MASK
    return (state ^ (state >> 32)) >> 2
