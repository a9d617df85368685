"""Checks that a number from the user lies within its range."""

from numbers import Integral, Real

from maiaray.errors import InputError

_LONGEST_S = 10**6


def require_count(name: str, value: int, least: int, most: int) -> int:
    """`value` as a plain integer, which NumPy's are not."""
    if not isinstance(value, Integral) or not least <= value <= most:
        raise InputError(f"{name} takes a whole number from {least} to {most}, not {value!r}.")
    return int(value)


def require_number(name: str, value: float, least: float, most: float) -> float:
    if not isinstance(value, Real) or not least <= value <= most:
        raise InputError(f"{name} takes a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)


def require_time_ps(name: str, value: float | str, least_ps: int = 0) -> int:
    """From seconds as a number, or from text with a unit."""
    # Late, since `--help` loads this file and needs no systems.
    from maiaray.systems.units import PS_PER_S, TIME, parse_quantity

    try:
        time_s = parse_quantity(value, TIME) / PS_PER_S if isinstance(value, str) else value
    except InputError as error:
        raise InputError(f"{name}: {error}") from None
    return round(
        require_number(f"In seconds, {name}", time_s, least_ps / PS_PER_S, _LONGEST_S) * PS_PER_S
    )
