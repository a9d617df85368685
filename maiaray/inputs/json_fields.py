"""A model's JSON files, read field by field so that every error names its file and field."""

import json
import re
from collections.abc import Iterator, Mapping, ValuesView
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from maiaray.errors import InputError, quote
from maiaray.inputs.text import read_text

LFS_POINTER = "version https://git-lfs"
LFS_ADVICE = "is a Git LFS pointer, not the file itself. Run `git lfs pull` in its repository."

# The largest published tokenizers and indexes have about a quarter of this.
_LIMIT_BYTES = 128 * 2**20
_CONFIG_LIMIT_BYTES = 16 * 2**20
_MOST_DEPTH = 64


def read_json_text(path: Path, limit_bytes: int = _LIMIT_BYTES) -> str:
    """The text of a JSON file, for a library that parses it itself."""
    text = read_text(path, limit_bytes)
    if text.startswith(LFS_POINTER):
        raise InputError(f"{path} {LFS_ADVICE}")
    return text


def show(value: object) -> str:
    """A value as its file spells it, cut short enough for a message."""
    text = json.dumps(value)
    return text if len(text) <= 60 else f"{text[:57]}..."


def flattened(values: Mapping[str, Any], depth: int = 3, at: str = "") -> Iterator[tuple[str, Any]]:
    """With dots in the names of nested values, up to `depth` of them."""
    for name, each in values.items():
        if isinstance(each, dict) and at.count(".") < depth:
            yield from flattened(each, depth, f"{at}{name}.")
        else:
            yield f"{at}{name}", each


def _starts(key: str, text: str) -> list[int]:
    return [each.start() for each in re.finditer(rf'"{re.escape(key)}"\s*:', text)]


def _without_conflicts(path: Path, text: str, pairs: list[tuple[str, object]]) -> dict[str, object]:
    values = dict(pairs)
    for key, value in pairs if len(values) < len(pairs) else ():
        if value is not values[key] and value != values[key]:
            starts = _starts(key, text)
            line = text.count("\n", 0, starts[-1] if starts else 0) + 1
            raise InputError(
                f"{path}, line {line}: {quote(key)} is given twice, as {show(value)} and as "
                f"{show(values[key])}. Keep one."
            )
    return values


def _require_shallow(path: Path, value: object) -> None:
    """What the parser just manages would overflow the stack of whatever walks it later."""
    level = [value]
    for _ in range(_MOST_DEPTH + 1):
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        level = [
            child
            for children in inner
            if isinstance(children, list | ValuesView)
            for child in children
        ]
    if level:
        raise _too_deep(path)


def _too_deep(path: Path) -> InputError:
    return InputError(f"{path}: nested more than {_MOST_DEPTH} levels deep.")


@dataclass(frozen=True)
class Fields:
    """A JSON object. A null field counts as absent, and one without a default is required."""

    values: Mapping[str, object]
    origin: str
    prefix: str = ""
    written: str = field(default="", repr=False)
    """The text of a file that people edit, to find a field's line in."""

    @classmethod
    def read(cls, path: Path, origin: str | None = None, is_config: bool = False) -> Self:
        """Errors about fields name `origin`, by default the path."""
        text = read_json_text(path, _CONFIG_LIMIT_BYTES if is_config else _LIMIT_BYTES)
        # People edit configs, and add a key without seeing that it is there already.
        hook = partial(_without_conflicts, path, text) if is_config else None
        try:
            values = json.loads(text, object_pairs_hook=hook)
        except RecursionError:
            raise _too_deep(path) from None
        except ValueError as error:
            raise InputError(
                f"{path} is not valid JSON: {error}. Correct it or download it again."
            ) from error
        _require_shallow(path, values)
        if not isinstance(values, dict):
            raise InputError(f"{path} must hold a JSON object, not {show(values)}.")
        return cls(values, origin or str(path), written=text if is_config else "")

    def get(self, key: str, default: object = None) -> object:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, limit: int, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if type(value) is not int or not least <= value <= limit:
            raise self.invalid(key, f"a whole number from {least} to {limit:,}")
        return value

    def number(self, key: str, low: float, high: float, default: float | None = None) -> float:
        value = self.get(key, default)
        if isinstance(value, bool) or not (isinstance(value, int | float) and low <= value <= high):
            raise self.invalid(key, f"a number from {low:g} to {high:g}")
        return float(value)

    def flag(self, key: str) -> bool:
        value = self.get(key, False)
        if not isinstance(value, bool):
            raise self.invalid(key, "true or false")
        return value

    def text(self, key: str, default: str | None = None) -> str:
        value = self.get(key, default)
        if not isinstance(value, str):
            raise self.invalid(key, "a string")
        return value

    def texts(self, key: str) -> list[str]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
            raise self.invalid(key, "a list of strings")
        return value

    def numbers(self, key: str, least: int, most: int) -> list[int]:
        value = self.get(key, [])
        if not isinstance(value, list) or not all(
            type(item) is int and least <= item <= most for item in value
        ):
            raise self.invalid(key, f"a list of whole numbers from {least} to {most:,}")
        return value

    def require(self, key: str, only: object) -> None:
        """Refuse any other value. A field that is absent has this one."""
        if self.get(key, only) != only:
            raise self.unsupported(key, f"Use a model in which it is {show(only)}.")

    def section(self, key: str) -> "Fields":
        value = self.get(key, {})
        if not isinstance(value, dict):
            raise self.invalid(key, "an object")
        return Fields(value, self.origin, f"{self.prefix}{key}.", self.written)

    def invalid(self, key: str, expected: str) -> InputError:
        found = "missing" if self.get(key) is None else show(self.get(key))
        return InputError(f"{self._named(key)} is {found}; it must be {expected}.")

    def unsupported(self, key: str, advice: str) -> InputError:
        return InputError(
            f"{self._named(key)} is {show(self.get(key))}, which is not supported. {advice}"
        )

    def _named(self, key: str) -> str:
        """With its line, unless the same key is in several sections."""
        place, starts = self.origin, _starts(key, self.written)
        if key in self.values and len(starts) == 1:
            line = self.written.count("\n", 0, starts[0]) + 1
            place += f", line {line}"
        return f"{place}: `{self.prefix}{key}`"
