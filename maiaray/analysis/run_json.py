"""A run's run.json, checked for the parts that readers rely on."""

import json
import os
from collections.abc import Callable
from glob import escape, glob
from pathlib import Path
from typing import Any

from maiaray.emulator.trace.folder import JOURNAL, RESERVE
from maiaray.emulator.trace.schemas import FORMAT_VERSION
from maiaray.errors import InputError
from maiaray.inputs.text import read_text

_LIMIT_BYTES = 1 << 30
_MOST_CHIPS = 1 << 17


def read_description(folder: Path) -> dict[str, Any]:
    path = folder / "run.json"
    if not os.path.isfile(path):  # noqa: PTH113
        runs = sorted(glob(os.path.join(escape(str(folder)), "*", "run.json")))  # noqa: PTH118, PTH207
        hint = (
            f"It holds runs, such as {Path(runs[-1]).parent}."
            if runs
            else "Give a run's folder, such as a result's run_dir."
        )
        if os.path.isfile(folder / RESERVE):  # noqa: PTH113
            hint = "Its process has recorded nothing yet, or was killed before it could."
        raise InputError(f"{folder} is not a run: it has no run.json. {hint}")
    try:
        description: dict[str, Any] = json.loads(read_text(path, _LIMIT_BYTES))
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    require_format(path, description.get("format") if isinstance(description, dict) else None)
    for key, is_sound in _PARTS.items():
        if not is_sound(description.get(key, _IF_ABSENT.get(key))):
            raise InputError(f"{path} is damaged: `{key}` is missing or of the wrong kind.")
    if description["status"] == "partial" and not description["launches"]:
        description["launches"] = _journalled_launches(folder / JOURNAL)
    return description


def _journalled_launches(path: Path) -> list[dict[str, Any]]:
    """The launches of a run that is still going, or was killed."""
    launches: list[dict[str, Any]] = []
    try:
        # What follows the last line end was cut short.
        for entry in map(json.loads, path.read_bytes().split(b"\n")[:-1]):
            if "start_ps" in entry:
                launches.append(entry)
            else:
                launches[-1] |= entry
    except FileNotFoundError:
        return []
    except (OSError, ValueError, TypeError, IndexError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {error}.") from None
    if not _is_list(launches, _is_launch):
        raise InputError(f"{path} is damaged: a launch has a key of the wrong kind.")
    return launches


def require_format(path: Path, version: object) -> None:
    if type(version) is not int or version < 1:
        raise InputError(f"{path} was not written by maiaray: it does not say its format.")
    if version > FORMAT_VERSION:
        raise InputError(
            f"{path} is of format {version}, and this maiaray reads up to {FORMAT_VERSION}. "
            "Upgrade it."
        )


def _is_count(value: Any, limit: int = 1 << 63) -> bool:
    return type(value) is int and 0 <= value < limit


def _is_list(value: Any, is_sound: Callable[[Any], bool]) -> bool:
    return isinstance(value, list) and all(map(is_sound, value))


def _has(value: Any, **kinds: type) -> bool:
    return isinstance(value, dict) and all(isinstance(value.get(k), v) for k, v in kinds.items())


def _is_launch(value: Any) -> bool:
    return (
        _has(value, program=str, arguments=dict)
        and _is_count(value.get("start_ps"))
        and _is_count(value.get("end_ps", 0))
    )


def _is_system(value: Any) -> bool:
    return _has(value, name=str) and _is_list(
        value.get("parameters"), lambda each: _has(each, key=str, text=str, tag=str, source=str)
    )


_PARTS: dict[str, Callable[[Any], bool]] = {
    "command": lambda value: isinstance(value, str),
    "settings": _has,
    "system": _is_system,
    "other_systems": lambda value: _is_list(value, _is_system),
    "chips": lambda value: _is_list(value, lambda each: _is_count(each, _MOST_CHIPS)),
    "launches": lambda value: _is_list(value, _is_launch),
    "status": lambda value: value in ("complete", "partial"),
    "checksums": lambda value: _has(value) and all(map(_is_count, value.values())),
    "result": lambda value: value is None or _has(value),
}
_IF_ABSENT: dict[str, object] = {"other_systems": [], "checksums": {}}
