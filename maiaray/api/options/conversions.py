"""The values of options in their other forms: a system, a quantity, text, flags and JSON."""

import ast
import re
from collections.abc import Iterator, Mapping
from os import PathLike
from typing import Any

import numpy as np

from maiaray.api.options.option import Option, require_number
from maiaray.errors import InputError, quote
from maiaray.serving.engine.policies import Router, Scheduler
from maiaray.systems import System, load_system
from maiaray.systems.units import PS_PER_S, TIME, Dimension, parse_quantity

_LONGEST_S = 10**6
_RANGE = re.compile(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?")


def system_of(options: Mapping[str, Any]) -> System:
    return load_system(options["system"], options["overrides"], options["profile"])


def literal(text: str) -> object:
    """As Python reads it, or else as it is."""
    try:
        return ast.literal_eval(text)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return text


def listed(settings: Any) -> list[str]:
    if isinstance(settings, Mapping):
        return [f"{key}={value}" for key, value in settings.items()]
    return [settings] if isinstance(settings, str) else list(settings)


def plain(value: object) -> object:
    """As JSON can hold it."""
    if isinstance(value, Scheduler | Router):
        return type(value).__qualname__
    if isinstance(value, Mapping):
        return {str(key): plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if isinstance(value, System):
        return value.name
    if isinstance(value, np.generic):
        return value.item()
    return value if isinstance(value, int | float | None) else str(value)


def as_flags(values: Mapping[str, Any], declared: Mapping[str, Option]) -> list[str]:
    """The words of a command line, for the values that differ from their defaults."""
    words: list[str] = []
    for name, value in values.items():
        option = declared[name]
        flags = option.flags(name)
        if value is None or value == option.default:
            continue
        if option.types == {bool}:
            words += [flags[0] if value else flags[-1]] * (bool(value) != option.default)
        elif option.repeats and not isinstance(value, PathLike):
            words += [word for each in listed(value) for word in (flags[0], str(each))]
        else:
            unit = "s" * option.metavar.startswith("TIME")
            ends = value if isinstance(value, tuple | list) else [value]
            text = ":".join(end if isinstance(end, str) else f"{plain(end)}{unit}" for end in ends)
            words += [flags[0], text]
    return words


def make_reusable(options: dict[str, Any]) -> None:
    """For a command that runs more than once, since the first run would spend an iterator."""
    options |= {name: list(each) for name, each in options.items() if isinstance(each, Iterator)}


def require_quantity(flag: str, text: str, dimension: Dimension) -> int:
    try:
        return parse_quantity(text, dimension)
    except InputError as error:
        raise InputError(f"{flag}: {error}") from None


def require_time_ps(flag: str, value: float | str, least_ps: int = 0) -> int:
    """From seconds as a number, or from text with a unit."""
    time_s = require_quantity(flag, value, TIME) / PS_PER_S if isinstance(value, str) else value
    time_s = require_number(f"In seconds, {flag}", time_s, least_ps / PS_PER_S, _LONGEST_S)
    return round(time_s * PS_PER_S)


def chips_in(text: str, expected: str) -> Iterator[int]:
    """Of `0-3,48`, one by one, so that a huge range is refused at its first wrong chip."""
    ends = [_RANGE.fullmatch(each) for each in text.strip().strip("[]").rstrip(",").split(",")]
    ranges = [range(int(each[1]), int(each[2] or each[1]) + 1) for each in ends if each]
    if len(ranges) < len(ends) or not all(ranges):
        raise InputError(f"--chips takes {expected}; not {quote(text)}.")
    return (chip for each in ranges for chip in each)
