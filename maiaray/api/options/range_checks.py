"""Checks that a number from the user lies within its range."""

from numbers import Integral, Real

from maiaray.errors import InputError


def require_count(name: str, value: int, least: int, most: int) -> int:
    """`value` as a plain integer, which NumPy's are not."""
    if not isinstance(value, Integral) or not least <= value <= most:
        raise InputError(f"{name} takes a whole number from {least} to {most}, not {value!r}.")
    return int(value)


def require_number(name: str, value: float, least: float, most: float) -> float:
    if not isinstance(value, Real) or not least <= value <= most:
        raise InputError(f"{name} takes a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)
