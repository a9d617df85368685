"""Dates with times of day, as nanoseconds since 1970."""

import re
from datetime import date

import numpy as np
import pyarrow as pa

from maiaray.serving.logs.table import Cells, Column, integers, matches
from maiaray.serving.requests import NONE, NS_PER_S, Integers

_ISO = r"(?:19[7-9]|2[01][0-9])[0-9]-.*"
_CLOCK = re.compile(
    r"(?<![0-9])(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])"
    r"(?::(?P<second>[0-5][0-9])(?:[.,](?P<fraction>[0-9]{1,30}))?)?"
    r"\s?(?:(?P<half>[ap])\.?m\.?)?\s?(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<hours>[01]?[0-9])(?::?(?P<minutes>[0-5][0-9]))?(?: utc)?)?(?= |$)"
)
_NUMERIC = re.compile(r"([0-9]{1,4})([-/.]) ?([0-9]{1,2})\2 ?([0-9]{1,4})")
_FILLER = re.compile(
    r"\b(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|at|of)\b|(?<=[0-9])(?:st|nd|rd|th|t)\b"
)
_MONTHS = (
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_ORDERS = ("dmy", "mdy", "ymd")
_EPOCH = date(1970, 1, 1)
_LAST_YEAR = 2199
_LONGEST_DATE = 100
_NS_PER_DAY = 86_400 * NS_PER_S
_ADVICE = "Write it as `2024-03-04 18:15:46.68`."


def dates_ns(column: Column, text: Cells) -> Integers:
    """NONE where blank."""
    if matches(text, _ISO).sum() == len(text) - text.null_count:
        for zone in (None, "UTC"):
            try:
                # A cast that fails is slow to fail, so a sample goes first.
                text.slice(0, 100).cast(pa.timestamp("ns", zone))
                return integers(text.cast(pa.timestamp("ns", zone)), NONE)
            except pa.ArrowInvalid:
                continue
    return _any_spelling(column, text)


def _any_spelling(column: Column, text: Cells) -> Integers:
    records = np.flatnonzero(text.is_valid().to_numpy(zero_copy_only=False))
    spellings: dict[str, int] = {}
    days: list[list[int]] = []
    day_of, clock_ns = np.empty((2, len(records)), np.int64)
    zones: dict[int | None, int] = {}
    for place, cell in enumerate(text.drop_null().to_pylist()):
        day, clock_ns[place], zone_s = _split(cell.lower())
        if day not in spellings:
            spellings[day] = len(days)
            days.append([_day_number(day, order) for order in _ORDERS])
            if max(days[-1]) == NONE:
                cause = f"is not a date from 1970 to {_LAST_YEAR}. {_ADVICE}"
                raise column.error(int(records[place]), cause)
        day_of[place] = spellings[day]
        zones.setdefault(zone_s, place)
    if None in zones and any(zones):
        raise column.error(
            int(records[zones[None]]), "has no time zone, but other times have one that is not UTC."
        )
    by_order = np.array(days, np.int64)[day_of].T
    readings = [day * _NS_PER_DAY + clock_ns for day in by_order if day.min() != NONE]
    if not readings:
        place = (by_order == NONE).argmax(axis=1).max()
        cause = f"has day and month in another order than the dates before it. {_ADVICE}"
        raise column.error(int(records[place]), cause)
    for other in readings[1:]:
        shift = other - readings[0]
        if (shift != shift[0]).any():
            place = (shift != shift[0]).argmax() if shift[0] == 0 else 0
            cause = f"may have the day or the month first, which changes the result. {_ADVICE}"
            raise column.error(int(records[place]), cause)
    times = np.full(len(text), NONE)
    # A zone can move the first hours of 1970 below 0, and only differences matter.
    times[records] = readings[0] + _NS_PER_DAY
    return times


def _split(cell: str) -> tuple[str, int, int | None]:
    """The day as written, the time of day in UTC, and the zone's offset in seconds if stated."""
    if len(cell) > _LONGEST_DATE:
        return "", 0, None
    clock = _CLOCK.search(cell)
    if clock is None:
        return cell, 0, None
    hour = int(clock["hour"])
    if hour > (12 if clock["half"] else 23):
        return "", 0, None
    if clock["half"]:
        hour = hour % 12 + 12 * (clock["half"] == "p")
    zone_s = 0 if clock["utc"] else None
    if clock["sign"]:
        zone_s = int(clock["hours"]) * 3600 + int(clock["minutes"] or 0) * 60
        zone_s *= -1 if clock["sign"] == "-" else 1
    seconds = hour * 3600 + int(clock["minute"]) * 60 + int(clock["second"] or 0) - (zone_s or 0)
    fraction_ns = (int((clock["fraction"] or "")[:10].ljust(10, "0")) + 5) // 10
    return cell[: clock.start()] + cell[clock.end() :], seconds * NS_PER_S + fraction_ns, zone_s


def _day_number(text: str, order: str) -> int:
    """Days since 1970 or NONE. `order` counts only where the spelling leaves it open."""
    text = _FILLER.sub(" ", text).strip(" ,_")
    if numeric := _NUMERIC.fullmatch(text):
        parts = [numeric[1], numeric[3], numeric[4]]
        if len(parts[0]) == 4:
            order = "ymd"
        elif order == "ymd" and (numeric[2] != "-" or len(parts[2]) > 2):
            return NONE
    else:
        words = re.findall("[a-z]+", text)
        parts = re.findall("[0-9]+", text)
        if len(words) != 1 or len(parts) != 2 or re.search(r"[^-a-z0-9\s,./]", text):
            return NONE
        months = [n for n, name in enumerate(_MONTHS, 1) if name.startswith(words[0])]
        if len(months) != 1:
            return NONE
        parts.insert(1, str(months[0]))
        order = "ymd" if len(parts[0]) == 4 else "dmy"
    year, month, day = (int(parts[order.index(letter)]) for letter in "ymd")
    if len(parts[order.index("y")]) == 2:
        year += 2000
    try:
        return (date(year, month, day) - _EPOCH).days if 1970 <= year <= _LAST_YEAR else NONE
    except (ValueError, OverflowError):
        return NONE
