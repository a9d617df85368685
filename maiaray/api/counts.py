"""Whole numbers that users give."""

from numbers import Integral

from maiaray.errors import InputError


def require_count(name: str, value: int, least: int, most: int) -> int:
    """`value` as a plain integer, which NumPy's are not."""
    if not isinstance(value, Integral) or not least <= value <= most:
        raise InputError(f"{name} takes a whole number from {least} to {most}, not {value!r}.")
    return int(value)
