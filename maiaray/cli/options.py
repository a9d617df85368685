"""The flags that several commands share."""

import ast
import sys
from collections.abc import Callable
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from maiaray.errors import InputError

SystemOption = Annotated[
    str, Option("--system", metavar="NAME|FILE", help="A shipped system or a YAML file.")
]
SetOption = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Override a system parameter. Repeatable."),
]
ProfileOption = Annotated[
    str | None, Option("--profile", metavar="prefill|decode", help="The clock profile.")
]
FaultOption = Annotated[
    list[str] | None,
    Option("--fault", metavar="SPEC", help="Such as loss=0.01 or link-down=0:1@20us. Repeatable."),
]
ActorsOption = Annotated[
    str, Option("--actors", metavar="auto|per-chip|N|none", help="Where the chips run.")
]
OutOption = Annotated[
    Path | None, Option("--out", metavar="DIR", help="The run's folder; by default under runs/.")
]
DetailOption = Annotated[
    str,
    Option(
        "--detail", metavar="summary|ops|instructions|packets", help="How much the trace holds."
    ),
]
SeedOption = Annotated[int, Option("--seed", help="Seeds whatever is random in the run.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]
TpOption = Annotated[int, Option("--tp", help="Chips that share each layer.")]


Command = Callable[..., None]


def emulating(actors: str = "auto", detail: str = "ops") -> Callable[[Command], Command]:
    """Give a command the shared flags, as the arguments of its Python function in `shared`."""
    flags = {
        "system": (SystemOption, "maia200"),
        "overrides": (SetOption, None),
        "profile": (ProfileOption, None),
        "faults": (FaultOption, None),
        "actors": (ActorsOption, actors),
        "out": (OutOption, None),
        "detail": (DetailOption, detail),
        "seed": (SeedOption, 0),
    }

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**given: Any) -> None:
            shared = {name: given.pop(name) for name in flags}
            shared |= {name: shared[name] or () for name in ("overrides", "faults")}
            command(**given, shared=shared | {"progress": sys.stderr.isatty()})

        parameters = list(signature(command).parameters.values())
        at = [each.name for each in parameters].index("shared")
        parameters[at : at + 1] = [
            Parameter(name, Parameter.KEYWORD_ONLY, default=default, annotation=kind)
            for name, (kind, default) in flags.items()
        ]
        # Typer reads both.
        with_flags.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
        with_flags.__annotations__ = {each.name: each.annotation for each in parameters}
        return with_flags

    return decorate


def token_list(flag: str, text: str) -> list[int]:
    """`1,2,3`, also with spaces or in brackets as JSON has it."""
    try:
        return [int(word) for word in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{flag} takes token ids such as 1,2,3, not {text!r}.") from None


def named_values(flag: str, texts: list[str]) -> dict[str, object]:
    """Each NAME=VALUE, the value as a Python literal if it is one and otherwise as text."""
    values: dict[str, object] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise InputError(f"{flag} takes NAME=VALUE, not {text!r}.")
        try:
            values[name] = ast.literal_eval(value)
        except (ValueError, TypeError, SyntaxError, RecursionError):
            values[name] = value
    return values
