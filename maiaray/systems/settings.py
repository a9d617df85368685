"""One parameter's value as a file or an override gives it, with its provenance."""

import json
from dataclasses import dataclass, replace
from typing import Any

from maiaray.errors import InputError
from maiaray.inputs.yaml_tree import Node
from maiaray.systems import units
from maiaray.systems.keys import Key
from maiaray.systems.schema import Parameter

USER_TAG = "U"
TAGS = {"P": "published", "R": "reported", "D": "derived", "A": "assumed", USER_TAG: "yours"}


@dataclass(frozen=True)
class Setting:
    stored: int | tuple[int, ...] | tuple[tuple[int, ...], ...]
    """As the schema's field holds it."""
    parameter: Parameter
    origin: str
    """Where it was given, for messages."""


def read_setting(key: Key, node: Node, tag: str, source: str) -> Setting:
    """Parse a value in the dimension of `key`."""
    value = stored = _read(key, node, key.rank)
    if key.rank:
        text, unit = json.dumps(stored), key.field if key.rank == 2 else key.dimension.stored_unit
    else:
        text = " ".join(str(node.value).split())
        value, unit = _in_base_unit(stored, key, text)
    return Setting(stored, Parameter(key.name, value, unit, text, tag, source), node.origin)


def with_range(key: Key, setting: Setting, node: Node) -> Setting:
    """`node` has the least and the most that are plausible."""
    if key.rank or not isinstance(node.value, list) or len(node.value) != 2:
        form = "is for single values" if key.rank else "is [least, most], each with its unit"
        raise InputError(f"{node.origin}: the `range` of {key.name} {form}.")
    least, most = (read_setting(key, each, USER_TAG, "").parameter for each in node.value)
    values: Any = least.value, most.value
    if not values[0] <= setting.parameter.value <= values[1]:
        raise InputError(
            f"{node.origin}: {key.name} of {setting.parameter.text} is not within its `range`, "
            f"from {least.text} to {most.text}."
        )
    ranged = replace(setting.parameter, range=values, range_text=(least.text, most.text))
    return replace(setting, parameter=ranged)


def exact_text(stored: int, key: Key) -> str:
    if key.dimension is units.SHARE:
        return f"{stored / units.PPM_PER_PERCENT}%"
    return f"{stored} {key.dimension.stored_unit}"


def _read_number(key: Key, node: Node) -> int:
    if not isinstance(node.value, str) or not node.value:
        raise InputError(
            f"{node.origin}: {key.name} needs one value, such as `{key.dimension.example}`."
        )
    try:
        return units.parse_quantity(node.value, key.dimension)
    except InputError as error:
        raise InputError(f"{node.origin}: {key.name}: {error}") from None


def _read(key: Key, node: Node, rank: int) -> Any:
    """A number, or lists of them that are nested `rank` deep."""
    if not rank:
        return _read_number(key, node)
    items, example, is_flat = node.value, key.dimension.example, key.rank == 1
    if isinstance(items, list) and not (is_flat and any(type(n.value) is not str for n in items)):
        return tuple(_read(key, each, rank - 1) for each in items)
    noun, like = ("values", f"{example}, {example}") if is_flat else ("rows", "[0, 1], [1, 0]")
    raise InputError(f"{node.origin}: {key.name} needs a list of {noun}, such as `[{like}]`.")


def _in_base_unit(stored: int, key: Key, text: str) -> tuple[int | float, str]:
    if key.dimension is units.TIME:
        return stored / units.PS_PER_S, "s"
    if key.dimension is units.SHARE:
        return stored / units.PPM_PER_PERCENT, "%"
    if key.dimension in (units.ENERGY, units.BYTE_ENERGY):
        return stored / units.FJ_PER_J, key.dimension.stored_unit.removeprefix("f")
    if key.dimension is units.COUNT:
        return stored, units.split_quantity(text, units.COUNT)[1]
    return stored, key.dimension.stored_unit
