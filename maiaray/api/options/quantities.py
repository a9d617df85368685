"""Options that are written with a unit, or as ranges of chips."""

import re
from collections.abc import Iterator

from maiaray.api.options.option import require_number
from maiaray.errors import InputError, quote
from maiaray.systems.units import PS_PER_S, TIME, Dimension, parse_quantity

_LONGEST_S = 10**6
_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?")


def require_quantity(flag: str, text: str, dimension: Dimension) -> int:
    try:
        return parse_quantity(text, dimension)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def require_time_ps(flag: str, value: float | str, least_ps: int = 0) -> int:
    """From seconds as a number, or from text with a unit."""
    time_s = require_quantity(flag, value, TIME) / PS_PER_S if isinstance(value, str) else value
    time_s = require_number(f"In seconds, {flag}", time_s, least_ps / PS_PER_S, _LONGEST_S)
    return round(time_s * PS_PER_S)


def chips_in(text: str, expected: str) -> Iterator[int]:
    """Of `0-3,48`, one by one, so that a huge range is refused at its first wrong chip."""
    ends = [_RANGE.fullmatch(each) for each in text.strip().strip("[]").rstrip(",").split(",")]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) for each in ends if each]
    if len(ranges) < len(ends) or not all(ranges):
        raise InputError(f"--chips takes {expected}; not {quote(text)}.")
    return (chip for each in ranges for chip in each)
