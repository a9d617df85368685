"""The sections and tables that a page is made of, and how their cells show numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from maiaray.analysis.figure_format import format_number
from maiaray.systems.units import format_seconds

Json = dict[str, Any]


@dataclass(frozen=True)
class HtmlTable:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    folded: bool = False


@dataclass(frozen=True)
class Section:
    name: str
    title: str
    note: str
    figures: Sequence[Json] = ()
    tables: Sequence[HtmlTable] = ()
    timeline: Json | None = None


def seconds(time_s: float | None) -> str:
    return "" if time_s is None else format_seconds(time_s)


def number(value: float | None) -> str:
    return "" if value is None else format_number(value)
