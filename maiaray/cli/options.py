"""The flags that several commands share."""

import sys
from collections.abc import Callable, Sequence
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
AddressOption = Annotated[
    str | None, Option("--address", metavar="HOST:PORT|auto", help="A Ray cluster to run on.")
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
ArgumentsOption = Annotated[
    list[str] | None,
    Option("--arg", metavar="NAME=VALUE", help="For build(), a parameter or a key. Repeatable."),
]
SeedOption = Annotated[int, Option("--seed", help="Seeds whatever is random in the run.")]
JsonOption = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]


Command = Callable[..., None]
Flags = dict[str, tuple[object, object]]

_FORMATS = "bf16|fp8|mxfp8|mxfp6|mxfp4"
_POOL = "tp=4,first-chip=48"


def flag(
    kind: object, default: object, text: str, metavar: str | None = None
) -> tuple[object, object]:
    return Annotated[kind, Option(help=text, metavar=metavar)], default


def switch(name: str, text: str) -> tuple[object, object]:
    """Off unless it is given, and without a `--no-` form."""
    return Annotated[bool, Option(name, help=text)], False


CODE_FLAGS: Flags = {
    "family": flag(str | None, None, "A Python file that describes the model's family.", "FILE"),
    "replacements": (
        Annotated[
            list[str] | None,
            Option("--replace", metavar="FILE", help="Your kernels or collectives. Repeatable."),
        ],
        None,
    ),
    "checks": flag(bool, True, "Compare those with the shipped ones before they run."),
}
RANDOM_WEIGHTS: Flags = {
    "random_weights": switch("--random-weights", "Draw the weights from --seed, and read none.")
}

MODEL_FLAGS: Flags = {
    "tp": flag(int, 1, "Chips that share each layer."),
    "pp": flag(int, 1, "Pipeline stages."),
    "ep": flag(int, 1, "Runs of experts. Above --tp, attention is data-parallel."),
    "replicas": flag(int, 1, "Copies of the model, which divide the sequences."),
    "first_chip": flag(int, 0, "Where in the pod the layout begins."),
    "prefill": flag(str | None, None, "The layout of a pool that only prefills.", _POOL),
    "decode": flag(str | None, None, "The layout of the pool that takes its KV.", _POOL),
    "micro_batches": flag(int | None, None, "Parts of a step; by default to suit the layout."),
    "weights": flag(str | None, None, "Or fp8-block. By default the config's own.", _FORMATS),
    "activations": flag(
        str | None, None, "As narrow weights meet them.", _FORMATS.replace("|fp8", "")
    ),
    "kv": flag(str | None, None, "The KV cache's format.", _FORMATS),
    "page_tokens": flag(int, 16, "Tokens in a page of the KV cache."),
    "pin": flag(float, 0, "The share of cluster SRAM that keeps weights.", "SHARE"),
    "generation_config": flag(bool, True, "Apply the checkpoint's penalties and bans of tokens."),
    **CODE_FLAGS,
}

NETWORK_FLAGS: Flags = {
    "transport": flag(str | None, None, "Your own congestion control or path choice.", "FILE"),
    "background": flag(str | None, None, "Traffic beside the run, as for `replay`.", "FILE"),
}
RUN_FLAGS: Flags = {
    "values": flag(bool | None, None, "Compute values as well as time."),
    "checks": flag(bool | None, None, "Look for races and the like."),
    **NETWORK_FLAGS,
}
UNCERTAINTY_FLAGS: Flags = {
    "uncertainty": switch("--uncertainty", "Also draw the assumed parameters at random."),
    "draws": flag(int | None, None, "How many times; by default 100, and 24 for serve.", "N"),
}


def emulating(
    more: Flags | None = None, defaults: bool = True, without: Sequence[str] = ()
) -> Callable[[Command], Command]:
    """Give a command the shared flags, as the arguments of its Python function in `shared`.

    Without `defaults`, only those that were given are there.
    """
    common: Flags = {
        "system": (SystemOption, "maia200" if defaults else None),
        "overrides": (SetOption, None),
        "profile": (ProfileOption, None),
        "faults": (FaultOption, None),
        "actors": (ActorsOption, "auto" if defaults else None),
        "address": (AddressOption, None),
        "pod": flag(str | None, None, "Run on a pod that `pod up` started.", "NAME"),
        "retries": flag(int | None, None, "Start again if an actor or a machine is lost.", "N"),
        "out": (OutOption, None),
        "detail": (DetailOption, "ops" if defaults else None),
        "seed": (SeedOption, 0 if defaults else None),
    }
    flags = (more or {}) | {name: each for name, each in common.items() if name not in without}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def with_flags(**given: Any) -> None:
            shared = {name: given.pop(name) for name in flags}
            shared = {name: value for name, value in shared.items() if value is not None}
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


def named_values(texts: list[str] | None) -> dict[str, object]:
    """Each NAME=VALUE of `--arg`."""
    from maiaray.api.common.settings import literal

    values: dict[str, object] = {}
    for text in texts or ():
        name, equals, value = (part.strip() for part in text.partition("="))
        if not (name and equals):
            raise InputError(f"--arg takes NAME=VALUE, not {text!r}.")
        values[name] = literal(value)
    return values
