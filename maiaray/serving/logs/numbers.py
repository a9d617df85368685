"""Decimal text as exact integers, whichever marks it uses. No float is involved."""

import re
from decimal import ROUND_HALF_UP, Context, Decimal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.serving.logs.names import UNIT_DIGITS, Meaning
from maiaray.serving.logs.table import Cells, Column, Table, flags, integers, matches, without
from maiaray.serving.requests import MOST_TOKENS, NONE, Integers

LARGEST = 9 * 10**18

# Spreadsheets that write decimal commas put these between cells.
_ANY_MARK = (";", "\t")
_SPACES = " '_\u00a0\u2009\u2019\u202f"
_EXACT = Context(prec=200, rounding=ROUND_HALF_UP)
_UNIT = f" ?(?P<unit>{'|'.join(UNIT_DIGITS)})?"
_EITHER = r"\+?[1-9][0-9]{0,2}[.,][0-9]{3}" + _UNIT
_COUNTS = (Meaning.INPUT, Meaning.OUTPUT, Meaning.PROMPT_TOKENS)


def _grammar(point: str, group: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}(?:[{group}{_SPACES}][0-9]{{3}}){{1,9}}"
    fraction = f"[{point}][0-9]{{0,80}}"
    digits = f"(?:{grouped}|[0-9]{{1,40}})(?:{fraction})?|[{point}][0-9]{{1,80}}"
    return f"(?P<number>[-+]?(?:{digits})(?:[eE][-+]?[0-9]{{1,3}})?){_UNIT}"


# By decimal mark.
_GRAMMARS = {".": re.compile(_grammar(".", ",")), ",": re.compile(_grammar(",", "."))}
_TO_PLAIN = {
    ".": str.maketrans("", "", "," + _SPACES),
    ",": str.maketrans(",", ".", "." + _SPACES),
}


def token_counts(table: Table, column: Column) -> Integers:
    """NONE where blank."""
    counts = scaled(table, column, None)
    column.refuse(counts > MOST_TOKENS, f"is above the limit of {MOST_TOKENS:,} tokens.")
    return counts


def scaled(table: Table, column: Column, digits: int | None) -> Integers:
    """Times in ns, from a unit of `10**digits` ns; without `digits`, counts. NONE where blank."""
    text = column.text()
    shift = digits or 0
    # Whatever might pass LARGEST is left to the slow way.
    whole = f"(?:[0-9]{{1,{18 - shift}}}|[1-8][0-9]{{{18 - shift}}})"
    is_plain = matches(text, whole + (r"(?:\.0*)?" if digits is None else r"(?:\.[0-9]*)?"))
    is_odd = flags(text.is_valid()) & ~is_plain
    point: str | None = "."
    if is_odd.any() or table.delimiter in _ANY_MARK:
        is_either = matches(text, _EITHER)
        if is_either.any():
            point = _decimal_mark(table, text, is_count=digits is None)
        if point != ".":
            is_plain &= ~is_either
            is_odd |= is_either
    values = _plain(without(text, pa.array(~is_plain)), shift)
    records = np.flatnonzero(is_odd)
    distinct = text.take(records).dictionary_encode()
    places = integers(distinct.indices)
    read = []
    for place, cell in enumerate(distinct.dictionary.to_pylist()):
        try:
            read.append(_odd(cell, digits, point))
        except ValueError as cause:
            raise column.error(int(records[(places == place).argmax()]), str(cause)) from None
    values[records] = np.array(read, np.int64)[places]
    return values


def _plain(text: Cells, shift: int) -> Integers:
    if not pc.any(pc.match_substring(text, ".")).as_py():
        return np.where(flags(text.is_valid()), integers(text) * 10**shift, NONE)
    parts = pc.split_pattern(pc.binary_join_element_wise(text.fill_null("0"), "0", "."), ".")
    fraction = pc.utf8_rpad(pc.list_element(parts, 1), shift + 1, "0")
    tenths = integers(pc.utf8_slice_codeunits(fraction, 0, shift + 1))
    values = integers(pc.list_element(parts, 0)) * 10**shift + (tenths + 5) // 10
    return np.where(flags(text.is_valid()), values, NONE)


def _odd(cell: str, digits: int | None, point: str | None) -> int:
    if point is None and re.fullmatch(_EITHER, cell):
        raise ValueError(
            "may have a decimal mark or a thousands separator. Write the numbers without "
            "thousands separators, and with commas between cells."
        )
    for mark in ",." if point == "," else ".,":
        match = _GRAMMARS[mark].fullmatch(cell)
        if match and not (match["unit"] and digits is None):
            break
    else:
        example = "" if digits is None else ", such as `1.5` or `250ms`"
        raise ValueError(f"is not a number{example}.")
    shift = UNIT_DIGITS[match["unit"]] if match["unit"] else digits or 0
    exact = Decimal(match["number"].translate(_TO_PLAIN[mark])).scaleb(shift, _EXACT)
    if exact < 0:
        raise ValueError("is negative.")
    if exact > LARGEST:
        if digits is None:
            return LARGEST
        raise ValueError("is too large. Is its unit the one that the column's name gives?")
    rounded = exact.to_integral_value(context=_EXACT)
    if digits is None and rounded != exact:
        raise ValueError("is not a whole number.")
    return int(rounded)


def _decimal_mark(table: Table, text: Cells, is_count: bool) -> str | None:
    """Decides `1,234` and `1.234` by the column's other cells, then by the other columns."""
    marks = _marks_shown(text)
    if not marks and table.delimiter in _ANY_MARK:
        for meaning in (Meaning.TIME, Meaning.PAUSE, *_COUNTS):
            other = table.columns.get(meaning)
            if other and pa.types.is_string(other.cells.type):
                marks |= _marks_shown(other.text())
    if marks:
        return marks.pop() if len(marks) == 1 else None
    has_comma = matches(text, _EITHER.replace("[.,]", ",")).any()
    if table.delimiter != ";" and not has_comma:
        return "."
    if not is_count:
        return None
    if table.delimiter not in _ANY_MARK:
        return "."
    # A count is whole, so `1,234` is grouped; only `1,000` could be either.
    if (matches(text, _EITHER) & ~matches(text, ".*000")).any():
        return "." if has_comma else ","
    return None


def _marks_shown(text: Cells) -> set[str]:
    by_point, by_comma = (matches(text, _GRAMMARS[mark].pattern) for mark in ".,")
    only = {".": by_point & ~by_comma, ",": by_comma & ~by_point}
    return {mark for mark, cells in only.items() if cells.any()}
