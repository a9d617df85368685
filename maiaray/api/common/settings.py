"""A command's arguments in their other forms: as flags, as text, and in the trace."""

import ast
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from maiaray.serving.engine.policies import Router, Scheduler
from maiaray.systems import System

PARAMETERS = {
    "set": "overrides",
    "fault": "faults",
    "arg": "arguments",
    "file": "kernel",
    "layout": "layouts",
    "replace": "replacements",
}
"""Where a flag's name is not its parameter's."""

_FLAGS = {parameter: name for name, parameter in PARAMETERS.items()}


def flag_name(parameter: str) -> str:
    """Without its leading dashes."""
    return _FLAGS.get(parameter, parameter).replace("_", "-")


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
    """For the trace."""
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


def make_reusable(options: dict[str, Any]) -> None:
    """For a command that runs more than once, since the first run would spend an iterator."""
    options |= {name: list(each) for name, each in options.items() if isinstance(each, Iterator)}
