"""Dates with times of day, as nanoseconds since 1970."""

import re
from contextlib import suppress
from datetime import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.inputs.table import BLANK, Column, Integers, flags, integers, matches, without

DATE_LIKE = r".*(?:[0-9]:[0-9]|[0-9][-/].*[-/][0-9]|\..*\.[0-9]{4}|[A-Za-z]{3}.* [0-9]{4}).*"

_ISO = r"(?:19[7-9]|2[01][0-9])[0-9]-.*"
_DIGITS_TO_ISO = ("^(....)(..)(..)(..)(..)(..)$", r"\1-\2-\3 \4:\5:\6")
_CLOCK = (
    r"^(?P<before>|.*?[^0-9:])(?P<hour>[01]?[0-9]|2[0-3]):(?P<minute>[0-5][0-9])"
    r"(?::(?P<second>[0-5][0-9])(?:[.,](?P<fraction>[0-9]{1,9})[0-9]*)?)?"
    r"\pZ?(?:(?P<half>[ap])\.?m\.?)?\pZ?(?P<zone>(?:z|utc|gmt)?"
    r"(?:(?P<sign>[-+])(?P<hours>[01]?[0-9])(?::?(?P<minutes>[0-5][0-9]))?(?: utc)?)?)"
    r"(?P<after>| .*)$"
)
_FILLER = re.compile(
    r"\b(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*|at|of)\b|(?<=[0-9])(?:st|nd|rd|th|t)\b"
)
_SETTLED = ("%Y %m %d", "%Y %b %d", "%d %b %Y", "%b %d %Y", "%d %b %y", "%b %d %y")
_ORDERS = (("%d %m %Y", "%d %m %y"), ("%m %d %Y", "%m %d %y"), ("%y %m %d",))
_TIME_LIKE = re.compile(
    r"arriv|time|date|start|begin|^sent|submit|creat|receiv|ed.?at$|delay|offset|[\W_][mun]?s\W*$"
)
_DURATION = re.compile("duration|latency|elapsed|fct|ttft|tpot|itl|e2e")
_TIME_CELL = (
    r"[0-9]{1,4}[-/.][0-9]{1,2}[-/.][0-9]{2,4}(?:[ T].*)?|.{0,20}[0-9]:[0-5][0-9].{0,24}"
    r"|[1-3][0-9]{9}(?:[0-9]{3}){0,3}(?:\.[0-9]*)?|[0-9.]+ ?[mun]?s"
)
_ADVICE = "Write it as `2024-03-04 18:15:46.68`."


def may_be_time(column: Column) -> bool:
    """Whether a column that has no meaning looks as if it said when each row begins."""
    if pa.types.is_nested(column.cells.type) or _DURATION.search(name := column.name.lower()):
        return False
    is_like = _TIME_LIKE.search(name) or matches(column.text.drop_null(), _TIME_CELL).all()
    return bool(is_like and matches(column.text, ".*[0-9].*").any())


def dates_ns(column: Column) -> Integers:
    """BLANK where blank."""
    text, is_given = column.text, flags(column.text.is_valid())
    if matches(text.drop_null()[:1], "[0-9]{8,14}").any():
        text = pc.replace_substring_regex(pc.utf8_rpad(text, 14, "0"), *_DIGITS_TO_ISO)
    for zone in (None, "UTC") if (matches(text, _ISO) == is_given).all() else ():
        with suppress(pa.ArrowInvalid):
            # A cast that fails is slow to fail, so a sample goes first.
            text.slice(0, 100).cast(pa.timestamp("ns", zone))
            return integers(text.cast(pa.timestamp("ns", zone)), BLANK)
    spellings, clock_ns = _split(column)
    distinct = spellings.dictionary.to_pylist()
    known = [[_day_number(day, order) for order in _ORDERS] for day in distinct]
    days = np.array(known)[integers(spellings.indices)].T
    column.refuse(days.max(axis=0) == BLANK, f"is not a date from 1970 to 2199. {_ADVICE}")
    fits = np.logical_and.accumulate(days != BLANK, axis=1)
    column.refuse(fits.sum(axis=0) == 0, f"has day and month in a new order. {_ADVICE}")
    days = days[fits[:, -1]]
    differs = (days - days[0] != (days - days[0])[:, :1]).any(axis=0)
    column.refuse(differs, f"may have its day, month and year in several orders. {_ADVICE}")
    # A zone can move the first hours of 1970 below 0, and only differences matter.
    return np.where(is_given, (days[0] + 1) * 86_400 * 10**9 + clock_ns, BLANK)


def _split(column: Column) -> tuple[pa.DictionaryArray, Integers]:
    """The days as written, and the times of day in UTC."""
    text = pc.utf8_lower(column.text)
    found = pc.extract_regex(text, _CLOCK)
    part = dict(zip((each.name for each in found.type), found.flatten(), strict=True))
    part["fraction"] = pc.utf8_rpad(part["fraction"], 9, "0")
    hour, minute, second, fraction, hours, minutes = (
        integers(without(part[name], pc.equal(part[name], "")))
        for name in ("hour", "minute", "second", "fraction", "hours", "minutes")
    )
    hour = np.where(matches(part["half"], "a"), hour % 12, hour)
    hour = np.where(matches(part["half"], "p"), hour % 12 + 12, hour)
    offset = (hours * 60 + minutes) * np.where(matches(part["sign"], "-"), -1, 1)
    is_local = flags(text.is_valid()) & ~matches(part["zone"], ".+")
    column.refuse(is_local & offset.any(), "has no time zone, but others have one that is not UTC.")
    days = pc.coalesce(pc.binary_join_element_wise(part["before"], part["after"], " "), text)
    clock_ns = ((hour * 60 + minute - offset) * 60 + second) * 10**9 + fraction
    return days.fill_null(days.drop_null()[0]).dictionary_encode(), clock_ns


def _day_number(text: str, order: tuple[str, ...]) -> int:
    """Days since 1970 or BLANK. `order` counts only where the spelling leaves it open."""
    text = re.sub("([a-z]{3})[a-z]*", r"\1", _FILLER.sub(" ", text[:100]))
    text = re.sub(r"[-\s,./_]+", " ", text).strip()
    for form in (*_SETTLED, *order):
        with suppress(ValueError):
            day = datetime.strptime(f"{text} Z", f"{form} %z")
            return int(day.timestamp()) // 86_400 if 1970 <= day.year <= 2199 else BLANK
    return BLANK
