"""A family from a user's file: the config that it reads, and the functions that it gives."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

from maiaray.errors import ProgramError, UserCodeError
from maiaray.inputs.json_fields import Fields
from maiaray.inputs.user_code import UserFile
from maiaray.lang import Value, high
from maiaray.models.spec.layer import Function
from maiaray.models.spec.model import ModelSpec

_MOST_COUNT, _MOST_NUMBER = 2**31, 1e30


@dataclass(frozen=True)
class Reading:
    """A file applied to a config, which any process can repeat."""

    file: UserFile
    values: str
    """As JSON."""
    origin: str = field(compare=False, repr=False)


class Config:
    """A model's config.json. A field without a default is required, and errors name it."""

    def __init__(self, fields: Fields, reading: Reading) -> None:
        self._fields, self._reading = fields, reading

    def get(self, key: str, default: Any = None) -> Any:
        """Unchecked."""
        return self._fields.get(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        return self._fields.count(key, _MOST_COUNT, default)

    def number(self, key: str, default: float | None = None) -> float:
        return self._fields.number(key, -_MOST_NUMBER, _MOST_NUMBER, default)

    def flag(self, key: str, default: bool = False) -> bool:
        return default if self.get(key) is None else self._fields.flag(key)

    def require(self, key: str, only: object) -> None:
        """Refuse the model if the field is there with any other value."""
        self._fields.require(key, only)

    def updated(self, **values: object) -> "Config":
        fields = replace(self._fields, values={**self._fields.values, **values})
        return Config(fields, self._reading)


@dataclass(frozen=True)
class Model:
    """What `decoder` gives, for `describe` to return."""

    _config: ModelSpec
    _functions: tuple[Function, ...]


@dataclass(frozen=True)
class OwnFunction:
    """One of a model's `_functions`. Unlike that, it can be compared, hashed and pickled."""

    reading: Reading
    number: int

    def __call__(self, values: Value, *others: Value) -> Value:
        file, function = self.reading.file, _model(self.reading)._functions[self.number]
        where = file.line_of(function)
        try:
            with file.running():
                result: object = function(values, *others)
        except ProgramError as error:
            raise UserCodeError(str(error)) from error
        if not isinstance(result, Value):
            raise UserCodeError(f"{where}: this returns {type(result).__name__}, not a Value.")
        given, taken = (list(map(high, each.shape)) for each in (result, values))
        if given != taken:
            raise UserCodeError(f"{where}: this turns a value of shape {taken} into {given}.")
        return result


def model_types(file: UserFile) -> list[str]:
    names = file.names()
    types = names.get("MODEL_TYPES")
    is_listed = isinstance(types, list | tuple) and all(isinstance(each, str) for each in types)
    if not (types and is_listed and callable(names.get("describe"))):
        raise UserCodeError(
            f"{file} is not a family: it needs MODEL_TYPES, a list of the values of `model_type` "
            "that it is for, and a function describe(config)."
        )
    return list(types)


def describe_with(file: UserFile, fields: Fields) -> ModelSpec:
    return _model(Reading(file, json.dumps(fields.values), fields.origin))._config


@lru_cache(64)
def _model(reading: Reading) -> Model:
    file = reading.file
    describe: Callable[[Config], object] = file.names()["describe"]
    with file.running():
        model = describe(Config(Fields(json.loads(reading.values), reading.origin), reading))
    if not isinstance(model, Model):
        raise UserCodeError(
            f"{file.line_of(describe)}: describe returns {type(model).__name__}. "
            "Return what decoder(config, ...) gives."
        )
    return model
