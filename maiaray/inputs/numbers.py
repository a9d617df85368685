"""Decimal text as exact integers, whichever marks and units it uses. No float is involved."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal

import numpy as np
import pyarrow.compute as pc

from maiaray.inputs.table import BLANK, Cells, Column, Integers, Units, flags, integers, matches

LARGEST = 9 * 10**18
COUNTS: Units = {"": 1}

_PICOSECONDS = {
    "s sec secs second seconds": 10**12,
    "ms msec millis milliseconds": 10**9,
    "\u00b5s \u03bcs us usec microseconds": 10**6,
    "ns nanoseconds": 10**3,
} | {"ps": 1, "min": 60 * 10**12, "h": 3600 * 10**12}
# Spreadsheets that write decimal commas put these between cells.
_ANY_MARK = (";", "\t")
_SPACES = " '_\u00a0\u2009\u2019\u202f"
_EXACT = Context(prec=200, rounding=ROUND_HALF_UP)
_UNIT = "[ \u00a0\u202f]?(?P<unit>[A-Za-z\u00b5\u03bc]*)"
_EITHER = r"\+?[1-9][0-9]{0,2}[.,][0-9]{3}"


def _grammar(point: str, group: str) -> re.Pattern[str]:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{group}{_SPACES}][0-9]{{3}}){{1,9}}"
    fraction = f"[{point}][0-9]{{0,80}}"
    digits = f"(?:{grouped}|[0-9]{{1,40}})(?:{fraction})?|[{point}][0-9]{{1,80}}"
    return re.compile(f"(?P<number>[-+]?(?:{digits})(?:[eE][-+]?[0-9]{{1,3}})?){_UNIT}")


# By decimal mark.
_GRAMMARS = {".": _grammar(".", ","), ",": _grammar(",", ".")}
_TO_PLAIN = {".": str.maketrans("", "", "," + _SPACES), ",": str.maketrans(",", ".", "." + _SPACES)}


def time_units(per_second: int) -> Units:
    scale = Decimal(per_second) / 10**12
    return {unit: ps * scale for names, ps in _PICOSECONDS.items() for unit in names.split()}


def read_numbers(
    column: Column, units: Units = COUNTS, unit: str = "", most: int = LARGEST, needed: bool = False
) -> Integers:
    """BLANK where blank. `unit` is for cells with none, in a column whose name has none."""
    text, unit = column.text, column.unit or unit
    column.refuse(flags(text.is_null()) & needed, "has no value.")
    if text.null_count == len(text):
        return np.full(len(text), BLANK)
    scale = units.get(unit, 0)
    is_count, shift = "" in units and scale == 1, len(str(int(scale))) - 1
    # Whatever might pass LARGEST is left to the slow way.
    whole = f"(?:[0-9]{{1,{18 - shift}}}|[1-8][0-9]{{{18 - shift}}})"
    is_plain = matches(text, whole + (r"(?:\.0*)?" if is_count else r"(?:\.[0-9]*)?"))
    is_plain &= scale == 10**shift
    point: str | None = "."
    if is_plain.sum() < len(text) - text.null_count or column.table.delimiter in _ANY_MARK:
        is_either = matches(text, _EITHER + _UNIT)
        if is_either.any() and (point := _decimal_mark(column, text, is_count)) != ".":
            is_plain &= ~is_either
    values = np.full(len(text), BLANK)
    values[is_plain] = _plain(text.filter(is_plain), shift)
    rows = np.flatnonzero(flags(text.is_valid()) & ~is_plain)
    distinct = text.take(rows).dictionary_encode()
    places, read = integers(distinct.indices), list[int]()
    try:
        for cell in distinct.dictionary.to_pylist():
            read.append(min(parse_number(cell, units, unit, point), LARGEST + 1))
    except ValueError as cause:
        raise column.error(int(rows[(places == len(read)).argmax()]), str(cause)) from None
    values[rows] = np.array(read, np.int64)[places]
    column.refuse(values > most, f"is above the limit of {most // (scale or 1):,}{unit}.")
    return values


def parse_number(cell: str, units: Units = COUNTS, unit: str = "", point: str | None = ".") -> int:
    """`point` decides `1,234`, or None if nothing does. Raises `ValueError` with the cause."""
    if point is None and re.fullmatch(_EITHER + _UNIT, cell):
        raise ValueError("may have a decimal mark or a thousands separator. Write `6500` or `6.5`.")
    for mark in ",." if point == "," else ".,":
        if (match := _GRAMMARS[mark].fullmatch(cell)) and match["unit"] in (*units, ""):
            break
    else:
        raise ValueError("is not a number" + ", or its unit is unknown" * (len(units) > 1) + ".")
    number = Decimal(match["number"].translate(_TO_PLAIN[mark]))
    scale = units.get(match["unit"] or unit)
    if number < 0:
        raise ValueError("is negative.")
    if number and scale is None:
        raise ValueError("has no unit. End it, or its column's name, with one such as `us`.")
    exact = _EXACT.multiply(number, scale or 0)
    rounded = exact.to_integral_value(context=_EXACT)
    if "" in units and scale == 1 and rounded != exact:
        raise ValueError("is not a whole number.")
    return int(rounded)


def _plain(text: Cells, shift: int) -> Integers:
    if not pc.any(pc.match_substring(text, ".")).as_py():
        return integers(text) * np.int64(10**shift)
    parts = pc.split_pattern(pc.binary_join_element_wise(text, "0", "."), ".")
    fraction = pc.utf8_rpad(pc.list_element(parts, 1), shift + 1, "0")
    tenths = integers(pc.utf8_slice_codeunits(fraction, 0, shift + 1))
    return integers(pc.list_element(parts, 0)) * np.int64(10**shift) + (tenths + 5) // 10


def _decimal_mark(column: Column, text: Cells, is_count: bool) -> str | None:
    """Decides `1,234` and `1.234` by the column's other cells, then by the other columns."""
    table, marks = column.table, _marks_shown(text)
    if not marks and table.delimiter in _ANY_MARK:
        numeric = (c for c in table.columns() if c.meaning not in ("", *table.form.labels))
        marks = marks.union(*(_marks_shown(each.text) for each in numeric))
    if marks:
        return marks.pop() if len(marks) == 1 else None
    has_comma = matches(text, _EITHER.replace("[.,]", ",") + _UNIT).any()
    if table.delimiter != ";" and not has_comma:
        return "."
    # A count is whole, so `1,234` is grouped; only `1,000` could be either.
    is_grouped = matches(text, _EITHER) & ~(matches(text, ".*000") & (table.delimiter in _ANY_MARK))
    return ("." if has_comma else ",") if is_count and is_grouped.any() else None


def _marks_shown(text: Cells) -> set[str]:
    fits = {mark: matches(text, grammar.pattern) for mark, grammar in _GRAMMARS.items()}
    return {mark for mark, other in (".,", ",.") if (fits[mark] & ~fits[other]).any()}
