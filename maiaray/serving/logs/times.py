"""Times of arrival and pauses, in nanoseconds."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.serving.logs.dates import dates_ns
from maiaray.serving.logs.names import UNIT_DIGITS, Meaning
from maiaray.serving.logs.numbers import LARGEST, scaled
from maiaray.serving.logs.table import Column, Table, flags, integers, matches
from maiaray.serving.requests import LONGEST_NS, NONE, NS_PER_S, Integers

LONGEST_YEARS = LONGEST_NS // (NS_PER_S * 86_400 * 365)

_DATE_LIKE = r".*(?:[0-9]:[0-9]|[-/].*[-/]|\..*\.[0-9]{4}|[A-Za-z]{3}.* [0-9]{4}).*"
# From 2001 to 2096: narrow enough that no two units overlap.
_EPOCH_S = (10**9, 4 * 10**9)


def arrivals_ns(table: Table, count: int) -> Integers:
    """From any origin, and NONE where blank."""
    column = table.columns.get(Meaning.TIME)
    if column is None:
        return np.zeros(count, np.int64)
    if pa.types.is_temporal(column.cells.type):
        return _typed(column)
    text = column.text()
    first = text.drop_null().slice(0, 1)
    if matches(first, _DATE_LIKE).any():
        return dates_ns(column, text)
    digits = table.layout.time_digits
    if digits is not None:
        return scaled(table, column, digits)
    is_given = flags(text.is_valid())
    if (matches(text, ".*s") == is_given).all():
        return scaled(table, column, 0)
    return _since_1970(table, column)


def pauses_ns(table: Table, count: int) -> Integers:
    column = table.columns.get(Meaning.PAUSE)
    if column is None:
        return np.zeros(count, np.int64)
    if pa.types.is_duration(column.cells.type):
        pauses = _typed(column)
    else:
        pauses = scaled(table, column, table.layout.pause_digits)
    column.refuse(pauses > LONGEST_NS, f"is above the limit of {LONGEST_YEARS} years.")
    return np.maximum(pauses, 0)


def _typed(column: Column) -> Integers:
    scale = 10 ** UNIT_DIGITS[column.cells.type.unit]
    values = integers(column.cells)
    column.refuse((values < 0) | (values > LARGEST // scale), "is out of range.")
    return np.where(flags(pc.is_valid(column.cells)), values * scale, NONE)


def _since_1970(table: Table, column: Column) -> Integers:
    low, high = _EPOCH_S
    record = int(flags(column.text().is_valid()).argmax())
    alone = Column(column.name, column.cells.slice(record, 1), lambda _: column.locate(record))
    first = int(scaled(table, alone, 0)[0])
    for digits in (9, 6, 3, 0):
        if low * NS_PER_S <= first * 10**digits < high * NS_PER_S:
            times = scaled(table, column, digits)
            is_outside = (times < low * NS_PER_S) | (times >= high * NS_PER_S)
            column.refuse(is_outside & (times != NONE), "is not in the unit of the first time.")
            return times
    raise column.error(
        record,
        "is neither a date nor a time since 1970, so its unit is unknown. "
        "Name the column `arrival_s` or `arrival_ms`.",
    )
