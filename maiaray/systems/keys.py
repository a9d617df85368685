"""The keys of a description and their dimensions, derived from the schema's field names."""

import dataclasses
import difflib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, get_args, get_origin, get_type_hints

from maiaray.errors import InputError, quote
from maiaray.systems import units
from maiaray.systems.schema import Parameter, PerByte, System
from maiaray.systems.units import Dimension

_SUFFIXES = {
    "_bytes_per_cycle": units.CYCLE_RATE,
    "_bytes_per_s": units.RATE,
    "_bytes": units.SIZE,
    "_cycles": units.CYCLES,
    "_fj": units.ENERGY,
    "_hz": units.FREQUENCY,
    "_ppm": units.SHARE,
    "_ps": units.TIME,
    "_watts": units.POWER,
}


@dataclass(frozen=True)
class Key:
    name: str
    section: str
    field: str
    dimension: Dimension
    rank: int
    """0 for one value, 1 for a list, 2 for a list of rows."""


SECTIONS: dict[str, Any] = {
    name: kind
    for name, kind in get_type_hints(System).items()
    if dataclasses.is_dataclass(kind) and kind is not Parameter
}


def _derive_keys() -> Iterator[Key]:
    for section, section_type in SECTIONS.items():
        for field, kind in get_type_hints(section_type, include_extras=True).items():
            suffix = next((suffix for suffix in _SUFFIXES if field.endswith(suffix)), "")
            name = f"{section}.{field.removesuffix(suffix)}"
            yield Key(name, section, field, _dimension(field, suffix, kind), _rank(kind))


def _dimension(field: str, suffix: str, kind: object) -> Dimension:
    if kind == PerByte:
        return units.BYTE_ENERGY
    if field.endswith("_percent"):  # It stays in the key, as the numbers may be bare.
        return units.WHOLE_PERCENT
    return _SUFFIXES.get(suffix, units.COUNT)


def _rank(kind: object) -> int:
    return 1 + _rank(get_args(kind)[0]) if get_origin(kind) is tuple else 0


KEYS = {key.name: key for key in _derive_keys()}


def find_key(name: str, origin: str) -> Key:
    """Return the key called `name`, or raise an `InputError` that suggests the right one."""
    if name in KEYS:
        return KEYS[name]
    section = name.partition(".")[0]
    siblings = [key.name.partition(".")[2] for key in KEYS.values() if key.section == section]
    if siblings:
        hint = f"`{section}` has: {', '.join(siblings)}."
    else:
        hint = f"The sections are: {', '.join(SECTIONS)}."
    if name not in SECTIONS:
        hint = f"{_suggest_key(name)} {hint}".lstrip()
    raise InputError(f"{origin}: unknown key {quote(name)}. {hint}")


def _suggest_key(name: str) -> str:
    for key in KEYS.values():
        if name == f"{key.section}.{key.field}":
            return suggest(key.name, [key.name])
    without_section = [f"`{known}`" for known in KEYS if known.endswith(f".{name}")]
    if without_section:
        return f"Did you mean {' or '.join(without_section)}?"
    return suggest(name, KEYS)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the choice nearest to `word`, or nothing if none is near."""
    nearest = difflib.get_close_matches(word[:100].lower(), list(choices), n=1)
    return f"Did you mean `{nearest[0]}`?" if nearest else ""
