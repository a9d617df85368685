"""Dates with times of day, as nanoseconds since 1970."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa

from maiaray.inputs.table import (
    BLANK,
    SAMPLE_ROWS,
    Cells,
    Column,
    Integers,
    flags,
    integers,
    matches,
)

DATE_LIKE = r".*(?:[0-9]:[0-9]|[0-9][-/].*[-/][0-9]|\..*\.[0-9]{4}|[A-Za-z]{3}.* [0-9]{4}).*"

_ISO = r"(?:19[7-9]|2[01][0-9])[0-9]-.*"
_CLOCK = re.compile(
    r"(?<![0-9])(?P<hour>[0-9]{1,2}):(?P<minute>[0-5][0-9])"
    r"(?::(?P<second>[0-5][0-9])(?:[.,](?P<fraction>[0-9]{1,30}))?)?"
    r"\s?(?:(?P<half>[ap])\.?m\.?)?\s?(?P<utc>z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<hours>[01]?[0-9])(?::?(?P<minutes>[0-5][0-9]))?(?: utc)?)?(?= |$)"
)
_FILLER = re.compile(
    r"\b(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|at|of)\b|(?<=[0-9])(?:st|nd|rd|th|t)\b"
)
_SETTLED = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y")
_ORDERS = (("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"), ("%y-%m-%d",))
_TIME_LIKE = re.compile(
    r"arriv|time|date|start|begin|^sent|submit|creat|receiv|ed.?at$|delay|offset|[\W_][mun]?s\W*$"
)
_DURATION = re.compile("duration|latency|elapsed|fct|ttft|tpot|itl|e2e")
_NS_PER_S = 10**9
_LAST_YEAR = 2199
_LONGEST_DATE = 100
_NS_PER_DAY = 86_400 * _NS_PER_S
_ADVICE = "Write it as `2024-03-04 18:15:46.68`."


def may_be_time(column: Column) -> bool:
    """Whether a column that has no meaning looks as if it said when each row begins."""
    name = column.name.lower()
    if pa.types.is_nested(column.cells.type) or _DURATION.search(name):
        return False
    text = column.text().slice(0, SAMPLE_ROWS).drop_null()
    is_time = matches(
        text, r"[0-9][-0-9/.:,+ TZ]*(?:[AP]M|UTC)?|[A-Za-z]{3,9}[ ,].{8,30}"
    ) & matches(text, DATE_LIKE)
    is_time |= matches(text, r"[1-3][0-9]{9}(?:[0-9]{3}){0,3}(?:\.[0-9]*)?|[0-9.]+ ?[mun]?s")
    return bool(matches(text, ".*[0-9].*").any() and (_TIME_LIKE.search(name) or is_time.all()))


def dates_ns(column: Column, text: Cells) -> Integers:
    """BLANK where blank."""
    if matches(text, _ISO).sum() == len(text) - text.null_count:
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                # A cast that fails is slow to fail, so a sample goes first.
                text.slice(0, 100).cast(pa.timestamp("ns", zone))
                return integers(text.cast(pa.timestamp("ns", zone)), BLANK)
    return _any_spelling(column, text)


def _any_spelling(column: Column, text: Cells) -> Integers:
    records = np.flatnonzero(flags(text.is_valid()))
    spellings: dict[str, int] = {}
    days: list[list[int]] = []
    day_of, clock_ns = np.empty((2, len(records)), np.int64)
    zones: dict[int | None, int] = {}
    for place, cell in enumerate(text.drop_null().to_pylist()):
        day, clock_ns[place], zone_s = _split(cell.lower())
        if day not in spellings:
            spellings[day] = len(days)
            days.append([_day_number(day, order) for order in _ORDERS])
            if max(days[-1]) == BLANK:
                cause = f"is not a date from 1970 to {_LAST_YEAR}. {_ADVICE}"
                raise column.error(int(records[place]), cause)
        day_of[place] = spellings[day]
        zones.setdefault(zone_s, place)
    if None in zones and any(zones):
        raise column.error(
            int(records[zones[None]]), "has no time zone, but other times have one that is not UTC."
        )
    by_order = np.array(days, np.int64)[day_of].T
    readings = [day * _NS_PER_DAY + clock_ns for day in by_order if day.min() != BLANK]
    if not readings:
        place = (by_order == BLANK).argmax(axis=1).max()
        cause = f"has day and month in another order than the dates before it. {_ADVICE}"
        raise column.error(int(records[place]), cause)
    for other in readings[1:]:
        shift = other - readings[0]
        if (shift != shift[0]).any():
            place = (shift != shift[0]).argmax() if shift[0] == 0 else 0
            cause = f"may have the day or the month first, which changes the result. {_ADVICE}"
            raise column.error(int(records[place]), cause)
    times = np.full(len(text), BLANK)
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
    return cell[: clock.start()] + cell[clock.end() :], seconds * _NS_PER_S + fraction_ns, zone_s


def _day_number(text: str, order: tuple[str, ...]) -> int:
    """Days since 1970 or BLANK. `order` counts only where the spelling leaves it open."""
    text = re.sub("([a-z]{3})[a-z]*", r"\1", _FILLER.sub(" ", text)).strip(" ,_")
    for form in (*_SETTLED, *order):
        with suppress(ValueError):
            spelled = text if "-" in form else re.sub(r"[-\s,./]+", " ", text).strip()
            day = datetime.strptime(f"{spelled} Z", f"{form} %z")
            return int(day.timestamp()) // 86_400 if 1970 <= day.year <= _LAST_YEAR else BLANK
    return BLANK
