"""Times of arrival and pauses, in nanoseconds. A unit is stated, or settled by the content."""

import re
from dataclasses import replace

import numpy as np
import pyarrow as pa

from maiaray.errors import InputError, quote
from maiaray.inputs.dates import DATE_LIKE, dates_ns, may_be_time
from maiaray.inputs.numbers import LARGEST, read_numbers
from maiaray.inputs.table import Column, Table, flags, integers, matches, plain
from maiaray.serving.workload.logs.formats import UNITS, UNITS_NS, Format
from maiaray.serving.workload.requests import LONGEST_NS, NONE, Integers

_DAY_NS = int(UNITS_NS["days"])
LONGEST_YEARS = LONGEST_NS // (_DAY_NS * 365)
# From 2001 to 2096: narrow enough that no two units overlap.
_EPOCH_NS = (10**18, 4 * 10**18)
# Such as 2024010110, which is also a count of seconds since 1970.
_DATE_IN_DIGITS = "(?:2[0-9]|19[7-9][0-9]|20[0-9]{2})(?:0[1-9]|1[0-2])[0-3][0-9]{3,5}"
_GAPS = re.compile("inter.?arrival|(?<![a-z])(?:gaps?|iat)(?![a-z])", re.IGNORECASE)
_NO_TIME = "|n|no|nr|row|request|turn|.*(id|idx|index|number|tokens|len|length)|(unnamed|latency).*"


def arrivals_ns(column: Column, kind: Format, unit: str) -> tuple[Integers, str]:
    """From any origin, and NONE where blank. Also the unit, which `unit` states if it is given."""
    name, flag = plain(column.name), f"--columns time={column.name}"
    unit, column = unit or column.unit or "s" * (name == "arrivedat"), replace(column, unit="")
    if _GAPS.search(column.name):
        return pauses_ns(column, unit).cumsum(), f"gaps in {unit or 'their own units'}"
    is_typed = pa.types.is_temporal(column.cells.type)
    if is_typed or unit == "date" or matches(first := column.text.drop_null()[:1], DATE_LIKE).any():
        times = _typed(column) if is_typed else dates_ns(column)
        if unit != "date" and len(times) > 1 and times.any() and not (times % _DAY_NS).any():
            advice = f"If another column has it, join the two. If none does, give {flag}:date."
            raise column.error(0, f"has no time of day. {advice}")
        return times, "date"
    if unit or matches(first, ".*[a-z]").all():
        times = read_numbers(column, UNITS_NS, unit)
        if name.removesuffix(unit) in ("t", "time") and not column.table.form.chosen.get("time"):
            falls = np.append(False, np.diff(times) < 0) & (times != NONE)
            column.refuse(falls, f"is out of order, so it may be a duration. If not, give {flag}.")
        return times, unit or "each cell's own"
    value = int(read_numbers(replace(column, cells=column.cells[:1000]), UNITS_NS, "ns").max())
    may_be_date = matches(column.text.drop_null()[:1000], _DATE_IN_DIGITS).all()
    for unit in () if may_be_date else ("s", "ms", "us", "ns"):
        if _EPOCH_NS[0] <= value * UNITS_NS[unit] < _EPOCH_NS[1]:
            times = read_numbers(column, UNITS_NS, unit)
            is_early = (times < _EPOCH_NS[0]) & (times != NONE)
            if not (is_early.any() and kind.unit):
                column.refuse(is_early, f"is no time since 1970, as others are. Give {flag}:UNIT.")
                return times, f"{unit} since 1970"
    times = read_numbers(column, UNITS_NS, kind.unit or "us")
    # Mooncake's times are whole. With fractions, its names are some other tool's.
    is_settled = kind.unit and not (kind.name == "Mooncake" and (times[times > 0] % 10**6).any())
    is_settled = is_settled and name in ("timestamp", "starttimes") and not may_be_date
    if not is_settled and np.ptp(times[times >= 0]):
        raise InputError(
            f"{column.table.header}: nothing tells the unit of {quote(column.name)}. "
            f"Give {flag}:UNIT, with {UNITS}. guidellm counts s, Mooncake ms and a spreadsheet "
            "days (45292.5), and 20240101100000 or 2024010110 is a date."
        )
    return times, kind.unit


def refuse_unknown(table: Table, pause: Column) -> None:
    """To pass over one would make all requests arrive at once."""
    for column in (c for c in table.columns() if c.meaning in ("", "" if pause else "delay")):
        if may_be_time(column) or _has_trend(column):
            raise InputError(
                f"{table.header}: no column gives the time of arrival, unless {quote(column.name)} "
                f"does. Give --columns time={column.name}[:UNIT], or --columns time=none. "
                "If it is the gap since the request before, name it like `inter_arrival_ms`."
            )


def since_first(time: Column, times_ns: Integers, first: int) -> Integers:
    later_ns: Integers = times_ns - times_ns[first]
    cause = f"is more than {LONGEST_YEARS} years after {time.table.line(first)}."
    time.refuse(later_ns > LONGEST_NS, cause)
    return later_ns


def pauses_ns(column: Column, unit: str) -> Integers:
    is_typed = pa.types.is_duration(column.cells.type)
    pauses = _typed(column) if is_typed else read_numbers(column, UNITS_NS, unit)
    column.refuse(pauses > LONGEST_NS, f"is above the limit of {LONGEST_YEARS} years.")
    return np.maximum(pauses, 0)


def _has_trend(column: Column) -> bool:
    """A log that is written as requests end has its arrivals only roughly in order."""
    try:
        values = read_numbers(column, UNITS_NS, "us")
    except InputError:
        return False
    ranks = np.unique(values[values != NONE], return_inverse=True)[1]
    if not ranks.any() or re.fullmatch(_NO_TIME, plain(column.name)):
        return False
    is_sorted = len(np.setdiff1d(np.sign(np.diff(ranks)), [0])) == 1
    # Four standard deviations of what chance gives.
    least = np.clip(4 / np.sqrt(len(ranks)), 0.5, 0.85)
    return is_sorted or bool(abs(np.corrcoef(ranks, np.arange(len(ranks)))[0, 1]) > least)


def _typed(column: Column) -> Integers:
    scale = int(UNITS_NS[column.cells.type.unit])
    values = integers(column.cells)
    column.refuse((values < 0) | (values > LARGEST // scale), "is out of range.")
    return np.where(flags(column.cells.is_valid()), values * scale, NONE)
