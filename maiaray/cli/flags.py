"""Typer's parameters from a command's declaration, and the flags that need parsing."""

import sys
from collections.abc import Callable
from inspect import Parameter, Signature
from typing import Annotated, Any

import typer

from maiaray.api.options.option import REQUIRED, Option
from maiaray.api.options.registry import Command
from maiaray.errors import InputError

Handler = Callable[[dict[str, Any], bool], None]
"""Takes the arguments and flags that were given, by their Python names, and whether --json was."""

JSON = Option(False, "", "Print one JSON object and nothing else.", hint=bool)


def typer_callback(command: Command, handler: Handler) -> Callable[..., None]:
    """Typer is told of no default, so a workload file's own values win over what is left out."""

    def callback(json: bool | None, **flags: Any) -> None:
        given = {name: each for name, each in flags.items() if each is not None}
        for name in given.keys() & _PARSERS.keys():
            given[name] = _PARSERS[name](given[name])
        if "progress" in command.options:
            given["progress"] = sys.stderr.isatty()
        handler(given, bool(json))

    declared = command.parameters | {"json": JSON}
    parameters = [_parameter(name, each) for name, each in declared.items() if each.is_flag]
    # Typer reads both.
    vars(callback)["__signature__"] = Signature(parameters)
    callback.__annotations__ = {each.name: each.annotation for each in parameters}
    return callback


def _parameter(name: str, option: Option) -> Parameter:
    # What Python takes in several forms, such as a size, is left as text for the command to read.
    kind: Any = next((each for each in (bool, int, float) if option.types == {each}), str)
    text = option.description + f"  [default: {option.default_text}]" * bool(option.default_text)
    shown: Any = {"help": text, "metavar": option.placeholder or None, "show_default": False}
    if option.positional:
        info = typer.Argument(**shown)
    else:
        info = typer.Option("/".join(option.flags(name)), **shown)
    return Parameter(
        name,
        Parameter.KEYWORD_ONLY,
        default=REQUIRED if option.default is REQUIRED else None,
        annotation=Annotated[(list[kind] if option.repeats else kind) | None, info],
    )


def _token_ids(flag: str, text: str) -> list[int]:
    """`1,2,3`, also with spaces or in brackets as JSON has it."""
    try:
        return [int(word) for word in text.strip().strip("[]").replace(",", " ").split()]
    except ValueError:
        raise InputError(f"{flag} takes token ids such as 1,2,3, not {text!r}.") from None


def _named_values(texts: list[str]) -> dict[str, object]:
    from maiaray.api.options.conversions import literal

    values: dict[str, object] = {}
    for text in texts:
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise InputError(f"--arg takes NAME=VALUE, not {text!r}.")
        values[name] = literal(value)
    return values


_PARSERS: dict[str, Callable[[list[str]], object]] = {
    "arguments": _named_values,
    "prompt_tokens": lambda texts: [_token_ids("--prompt-tokens", each) for each in texts],
    "force_tokens": lambda texts: [_token_ids("--force-tokens", each) for each in texts],
}
