"""`--over KEY=VALUES`: the values that a sweep or a search goes through."""

from collections.abc import Mapping
from contextlib import suppress

from maiaray.api.options.commands import Over
from maiaray.api.options.conversions import require_quantity
from maiaray.errors import InputError, quote
from maiaray.systems.keys import find_key
from maiaray.systems.units import format_quantity, parse_quantity

_MOST_VALUES = 1000
_USUAL_STEPS = 5


def axes_of(over: Over) -> dict[str, list[object]]:
    if isinstance(over, Mapping):
        pairs = list(over.items())
    else:
        parts = [each.partition("=") for each in ([over] if isinstance(over, str) else over)]
        for key, equals, _ in parts:
            if not (key.strip() and equals):
                raise InputError(f"--over takes KEY=A,B,C; not {quote(key)}.")
        pairs = [(key.strip(), values) for key, _, values in parts]
    axes: dict[str, list[object]] = {}
    for key, given in pairs:
        if key in axes:
            raise InputError(f"--over gives {key} twice.")
        axes[key] = _spelt_out(key, given) if isinstance(given, str) else list(given)
        if not 0 < len(axes[key]) <= _MOST_VALUES:
            raise InputError(f"--over {key} takes 1 to {_MOST_VALUES:,} values.")
    return axes


def is_parameter(key: str) -> bool:
    """Of the system. Raises InputError for one that is misspelt."""
    return "." in key and bool(find_key(key, "--over"))


def number_of(key: str, value: object) -> float | None:
    """To plot it by. A system's parameter is in its stored unit."""
    with suppress(InputError, ValueError):
        if is_parameter(key):
            return parse_quantity(str(value), find_key(key, "").dimension)
        return number if abs(number := float(str(value))) < float("inf") else None
    return None


def _spelt_out(key: str, text: str) -> list[object]:
    if not (is_parameter(key) and ":" in text):
        return [word for each in text.split(";" if ";" in text else ",") if (word := each.strip())]
    dimension, (low, high, *rest) = find_key(key, "--over").dimension, text.split(":", 2)
    steps = rest[0].strip() if rest else str(_USUAL_STEPS)
    if not (steps.isdecimal() and len(steps) < 5 and int(steps) > 1):
        raise InputError(
            f"--over {key} takes LOW:HIGH:COUNT, with a count from 2; not {quote(text)}."
        )
    first, last = (require_quantity(f"--over {key}", each, dimension) for each in (low, high))
    shares = (step / (int(steps) - 1) for step in range(int(steps)))
    values = (
        first * (last / first) ** each if first and last else first + (last - first) * each
        for each in shares
    )
    return list(dict.fromkeys(format_quantity(round(each), dimension) for each in values))
