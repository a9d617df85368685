"""Times of arrival and pauses, in nanoseconds. A unit is stated, or settled by the content."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from maiaray.errors import InputError, quote
from maiaray.inputs.dates import DATE_LIKE, dates_ns, may_be_time
from maiaray.inputs.numbers import LARGEST, read_numbers
from maiaray.inputs.table import Column, Table, flags, integers, matches, plain
from maiaray.serving.workload.logs.formats import UNITS_NS, Format
from maiaray.serving.workload.requests import LONGEST_NS, NONE, NS_PER_S, Integers

LONGEST_YEARS = LONGEST_NS // (NS_PER_S * 86_400 * 365)

# From 2001 to 2096: narrow enough that no two units overlap.
_EPOCH_NS = (10**18, 4 * 10**18)
_NO_TIME = "|n|no|nr|row|request|turn|.*(id|idx|index|number|tokens|len|length)|(unnamed|latency).*"


def arrivals_ns(column: Column, kind: Format, unit: str) -> tuple[Integers, str]:
    """From any origin, and NONE where blank. Also the unit, which `unit` states if it is given."""
    if pa.types.is_temporal(column.cells.type):
        return _typed(column), "date"
    first = column.text.drop_null().slice(0, 1)
    if matches(first, DATE_LIKE).any():
        return dates_ns(column), "date"
    name, flag = plain(column.name), f"--columns time={column.name}"
    unit = unit or column.unit or "s" * (name == "arrivedat")
    column = replace(column, unit="") if column.unit else column
    if unit or matches(first, ".*[a-z]").all():
        times = read_numbers(column, UNITS_NS, unit)
        if name.removesuffix(unit) in ("t", "time") and not column.table.form.chosen.get("time"):
            falls = np.append(False, np.diff(times) < 0) & (times != NONE)
            column.refuse(falls, f"is out of order, so it may be a duration. If not, give {flag}.")
        return times, unit or "each cell's own"
    value = int(read_numbers(replace(column, cells=column.cells[:1000]), UNITS_NS, "ns").max())
    for unit in ("s", "ms", "us", "ns"):
        if _EPOCH_NS[0] <= value * UNITS_NS[unit] < _EPOCH_NS[1]:
            times = read_numbers(column, UNITS_NS, unit)
            is_early = (times < _EPOCH_NS[0]) & (times != NONE)
            if not (is_early.any() and kind.unit):
                column.refuse(is_early, f"is no time since 1970, as others are. Give {flag}:UNIT.")
                return times, f"{unit} since 1970"
    times = read_numbers(column, UNITS_NS, kind.unit or "us")
    # Mooncake's times are whole. With fractions, its names are some other tool's.
    is_settled = kind.unit and not (kind.name == "Mooncake" and (times[times > 0] % 10**6).any())
    if not (is_settled and name in ("timestamp", "starttimes")) and np.ptp(times[times >= 0]):
        raise InputError(
            f"{column.table.header}: nothing tells the unit of {quote(column.name)}. "
            f"Give {flag}:s for seconds, as guidellm counts, or :ms, as Mooncake does, :us or :ns."
        )
    return times, kind.unit


def refuse_unknown_times(table: Table, pause: Column) -> None:
    """To pass over one would make all requests arrive at once."""
    for column in table.columns():
        if column.meaning in ("", "" if pause else "delay") and (
            may_be_time(column) or _rises(column)
        ):
            raise InputError(
                f"{table.header}: no column gives the time of arrival, unless {quote(column.name)} "
                f"does. Give --columns time={column.name}[:UNIT], or --columns time=none."
            )


def pauses_ns(column: Column, unit: str) -> Integers:
    is_typed = pa.types.is_duration(column.cells.type)
    pauses = _typed(column) if is_typed else read_numbers(column, UNITS_NS, unit)
    column.refuse(pauses > LONGEST_NS, f"is above the limit of {LONGEST_YEARS} years.")
    return np.maximum(pauses, 0)


def _rises(column: Column) -> bool:
    try:
        values = read_numbers(column, UNITS_NS, "us")
    except InputError:
        return False
    steps = np.diff(values[values != NONE])
    return bool(steps.any() and (steps >= 0).all()) and not re.fullmatch(
        _NO_TIME, plain(column.name)
    )


def _typed(column: Column) -> Integers:
    scale = int(UNITS_NS[column.cells.type.unit])
    values = integers(column.cells)
    column.refuse((values < 0) | (values > LARGEST // scale), "is out of range.")
    return np.where(flags(column.cells.is_valid()), values * scale, NONE)
