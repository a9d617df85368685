"""Workload files: a command and its flags, as YAML."""

import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib import import_module
from inspect import Parameter, signature
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

from maiaray.api.options.conversions import listed, literal
from maiaray.api.options.option import FLAG_NAMES, alternatives, flag_name
from maiaray.errors import InputError, quote
from maiaray.inputs.text import read_text
from maiaray.inputs.user_code import find_file
from maiaray.inputs.yaml_tree import Node, parse_yaml
from maiaray.systems.keys import suggest

FORMAT_VERSION = 1
SUFFIXES = (".yaml", ".yml")

_COMMANDS = (
    *("generate", "estimate", "serve", "plan", "gemm"),
    *("collective", "traffic", "replay", "run", "system"),
)
_WRITTEN = ("out", "cache")
"""Other paths are read, and are first looked for beside the file."""
_NOT_IN_FILES = ("address", "pod")
"""A file from someone else must not choose who is sent the user's token and weights."""
_KEYWORDS = {flag: keyword for keyword, flag in FLAG_NAMES.items()}
_TRUTHS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_NOTHING = ("", "null", "~")
_WHOLE = re.compile(r"[+-]?([0-9]{1,3}(,[0-9]{3}){1,6}|[0-9][0-9_]{0,24})")
_LIMIT_BYTES = 4 * 2**20


def run_workload(file: Path, changes: Mapping[str, object], given: Mapping[str, Any]) -> Any:
    """`changes` replace keys of the file, and `given` are parameters that win over it."""
    path = find_file(file)
    root = parse_yaml(read_text(path, _LIMIT_BYTES), str(file))
    if not isinstance(root.value, dict):
        raise InputError(f"{root.origin}: expected keys and values, such as `command: estimate`.")
    nodes: dict[str, Node] = {}
    for key, node in root.value.items():
        if nodes.setdefault(_parameter(key), node) is not node:
            raise InputError(f"{node.origin}: {quote(key)} is already given in another spelling.")
    nodes |= {_parameter(key): _as_node(value, f"--arg {key}") for key, value in changes.items()}
    command, function = _command(nodes, str(file))
    parameters = signature(function).parameters
    hints = {name: each.annotation for name, each in parameters.items()}
    arguments = {}
    for name, node in nodes.items():
        if name in _NOT_IN_FILES:
            raise InputError(f"{node.origin}: a workload does not say where it runs. Use --{name}.")
        if name not in hints:
            known = [flag_name(each) for each in hints if each not in ("progress", *_NOT_IN_FILES)]
            hint = f"{suggest(name, known)} The keys are {', '.join(known)}."
            raise InputError(f"{node.origin}: {command} has no key {quote(name)}. {hint.lstrip()}")
        if node.value not in _NOTHING or (name == "prompt" and node.value):
            arguments[name] = _value(name, node, hints[name])
    for name in arguments.keys() - {*_WRITTEN, *map(_parameter, changes)}:
        if os.PathLike[str] in alternatives(hints[name]):
            arguments[name] = _beside(path, arguments[name])
    for name, value in given.items():
        if name not in hints and name != "progress":
            raise InputError(f"{file} runs {command}, which does not take `{name}`.")
        if name in hints:
            joined = name in ("overrides", "faults")
            arguments[name] = (
                [*listed(arguments.get(name, ())), *listed(value)] if joined else value
            )
    for name, each in parameters.items():
        if each.default is Parameter.empty and name not in arguments:
            raise InputError(f"{file}: {command} needs the key `{flag_name(name)}`.")
    if str(arguments.get("kernel", "")).lower().endswith(SUFFIXES):
        raise InputError(
            f"{nodes['kernel'].origin}: a workload runs a kernel, not another workload."
        )
    return function(**arguments)


def _beside(file: Path, value: object) -> object:
    if isinstance(value, list):
        return [_beside(file, each) for each in value]
    # No shell has seen the path. Unlike pathlib, these two raise nothing for an odd name.
    beside = file.parent / os.path.expanduser(str(value))  # noqa: PTH111
    return beside if os.path.exists(beside) else value  # noqa: PTH110


def _parameter(key: str) -> str:
    name = key.strip().lower().lstrip("-").replace("-", "_")
    return _KEYWORDS.get(name, name)


def _command(nodes: dict[str, Node], file: str) -> tuple[str, Callable[..., Any]]:
    """Takes out the keys that are about the file itself."""
    nodes.pop("description", None)
    version = nodes.pop("format", Node(str(FORMAT_VERSION), file))
    if version.value != str(FORMAT_VERSION):
        raise InputError(
            f"{version.origin}: this maiaray reads workloads of format {FORMAT_VERSION}. "
            "Upgrade it, or correct the number."
        )
    node = nodes.pop("command", Node("", file))
    name = str(node.value).lower()
    if name not in _COMMANDS:
        raise InputError(f"{node.origin}: `command` must be one of {', '.join(_COMMANDS)}.")
    if name == "system" and "system" in nodes:
        nodes["name"] = nodes.pop("system")
    return name, getattr(import_module(f"maiaray.api.{name}"), name)


def _value(name: str, node: Node, hint: Any) -> Any:
    """As the first of the parameter's types that the node can be."""
    options = alternatives(hint)
    origins = [get_origin(each) or each for each in options]
    value, wrong = node.value, f"{node.origin}: `{name.replace('_', '-')}`"
    if isinstance(value, dict):
        if Mapping not in origins:
            raise InputError(f"{wrong} takes a value, not keys.")
        convert = _literal if name == "arguments" else _plain
        return {key: convert(each) for key, each in value.items()}
    if isinstance(value, str) and name.endswith("_tokens") and int not in origins:
        value = [Node(word, node.origin) for word in value.replace(",", " ").split()]
    if isinstance(value, list):
        items = [get_args(each)[0] for each in options if get_origin(each) in (Sequence, Iterable)]
        if not items:
            raise InputError(f"{wrong} takes one value, not a list.")
        nested = any(isinstance(each.value, list) for each in value)
        return [_value(name, each, items[-1 if nested else 0]) for each in value]
    if str in origins or Literal in origins:
        return value
    if bool in origins and value.lower() in _TRUTHS:
        return _TRUTHS[value.lower()]
    if int in origins and _WHOLE.fullmatch(value):
        return int(value.replace(",", "").replace("_", ""))
    try:
        number = float(value)
        if float in origins or (int in origins and number.is_integer()):
            return number if float in origins else int(number)
    except ValueError:
        pass
    kinds = {bool: "true or false", int: "a whole number", float: "a number"}
    expected = next(kinds.get(each, "keys and values") for each in origins if each is not NoneType)
    raise InputError(f"{wrong} takes {expected}, not {quote(value)}.")


def _plain(node: Node) -> object:
    if isinstance(node.value, dict):
        raise InputError(
            f"{node.origin}: expected a value. Write nested keys with dots, as in hbm.capacity."
        )
    return node.value if isinstance(node.value, str) else list(map(_plain, node.value))


def _literal(node: Node) -> object:
    if isinstance(node.value, list):
        return list(map(_literal, node.value))
    text = str(_plain(node))
    return literal({"true": "True", "false": "False"}.get(text, text))


def _as_node(value: object, origin: str) -> Node:
    if isinstance(value, Mapping):
        return Node({str(key): _as_node(each, origin) for key, each in value.items()}, origin)
    if isinstance(value, list | tuple):
        return Node([_as_node(each, origin) for each in value], origin)
    return Node("" if value is None else str(value), origin)
