"""The numbers in a list of flows. What cannot be read raises `ValueError` with the cause."""

import re

from maiaray.errors import InputError
from maiaray.replays.workload import LATEST_PS, MOST_BYTES, MOST_RANKS
from maiaray.systems.units import (
    COUNT,
    SIZE,
    TIME,
    Dimension,
    format_quantity,
    parse_quantity,
    quote,
)

_NUMBER = re.compile(r"([-+]?[0-9.,' _\u00a0\u2009\u2019\u202f]*[0-9.](?:[eE][-+]?[0-9]+)?)\s*(.*)")
_SPACES = re.compile(r"(?<=[0-9])[' _\u00a0\u2009\u2019\u202f](?=[0-9]{3}(?![0-9]))")
_EITHER = re.compile(r"\+?[1-9][0-9]{0,2}[.,][0-9]{3}")
_GROUPED = {
    mark: re.compile(rf"\+?[1-9][0-9]{{0,2}}(\{mark}[0-9]{{3}})+(\{other}[0-9]*)?")
    for mark, other in (",.", ".,")
}


def rank(text: str, decimal_commas: bool = False) -> int:
    number = count(text, decimal_commas)
    if number >= MOST_RANKS:
        raise ValueError(f"{quote(text)} is above the limit of {MOST_RANKS - 1:,}.")
    return number


def count(text: str, decimal_commas: bool = False) -> int:
    return _quantity(text, COUNT, "", decimal_commas, 1 << 62)


def size_bytes(text: str, unit: str = "", decimal_commas: bool = False) -> int:
    return _quantity(text, SIZE, unit, decimal_commas, MOST_BYTES)


def time_ps(text: str, unit: str, decimal_commas: bool = False) -> int:
    return _quantity(text, TIME, unit, decimal_commas, LATEST_PS)


def _quantity(text: str, kind: Dimension, unit: str, decimal_commas: bool, most: int) -> int:
    """`unit` is for a number that has none of its own."""
    if text.isascii() and text.isdecimal() and len(text) < 20 and unit in kind.scales:
        value = int(int(text) * kind.scales[unit])
    else:
        # A line break would fail only the end of the pattern, after every split of the digits.
        match = None if "\n" in text else _NUMBER.fullmatch(text)
        if match is None:
            raise ValueError(f"{quote(text)} is not a number." if text else "is empty.")
        unit = match[2] or unit
        number = _plain(match[1], decimal_commas, is_whole=kind.scales.get(unit) == 1)
        try:
            value = parse_quantity(f"{number} {unit}".strip(), kind)
        except InputError as error:
            raise ValueError(str(error)) from None
    if value > most:
        raise ValueError(f"{quote(text)} is above the limit of {format_quantity(most, kind)}.")
    return value


def _plain(written: str, decimal_commas: bool, is_whole: bool) -> str:
    """With a decimal point and no groups. `decimal_commas`: the file's sort may have them."""
    number = _SPACES.sub("", written)
    if _EITHER.fullmatch(number):
        has_comma = "," in number
        if not (has_comma or decimal_commas):
            return number
        if is_whole and (not decimal_commas or not number.endswith("000")):
            return re.sub("[.,]", "", number)
        raise ValueError(
            f"{quote(written)} may have a decimal mark or a thousands separator. Write it without "
            "thousands separators, and with commas between cells."
        )
    for mark, grouped in _GROUPED.items():
        if grouped.fullmatch(number):
            return number.replace(mark, "").replace(",", ".")
    return number.replace(",", ".") if "." not in number else number
