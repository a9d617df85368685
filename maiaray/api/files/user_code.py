"""Runs users' Python files where they lie, for the functions and classes that they define."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from maiaray.api.options.shared import Transport
from maiaray.emulator.fabric.congestion_api import CongestionControl, PathChoice, Scheme
from maiaray.errors import InputError
from maiaray.inputs.user_code import find_file, run_file
from maiaray.inputs.user_errors import beside, errors_explained, require_change

_POLICY = "__policy__"
_BASES = (CongestionControl, PathChoice)
_WANTED = "a subclass of maiaray.CongestionControl, one of maiaray.PathChoice, or one of each"


def function_from_file(file: Path, name: str) -> Callable[..., None]:
    with running_users_code(file):
        function: Callable[..., None] | None = run_file(find_file(file), "__algorithm__").get(name)
    if not callable(function):
        raise InputError(f"{file} has no function {name}(c).")
    return function


def classes_from_file(file: Path, base: type | tuple[type, ...]) -> list[Any]:
    """The subclasses that it defines itself."""
    with running_users_code(file):
        names = run_file(find_file(file).absolute(), _POLICY)
    classes = [each for each in names.values() if isinstance(each, type) and issubclass(each, base)]
    return list(dict.fromkeys(each for each in classes if each.__module__ == _POLICY))


def running_users_code(file: Path) -> AbstractContextManager[None]:
    return running_code_from(find_file(file))


@contextmanager
def running_code_from(*paths: Path) -> Iterator[None]:
    """Their neighbours can be imported, and what they print stays out of a JSON result."""
    with ExitStack() as stack:
        for path in paths:
            sys.path.insert(0, folder := str(path.absolute().parent))
            stack.callback(sys.path.remove, folder)
            stack.enter_context(errors_explained(str(path), beside(path)))
        yield


def load_scheme(transport: Transport) -> Scheme | None:
    if transport is None:
        return None
    classes: Sequence[Any]
    if isinstance(transport, str | os.PathLike):
        if not str(transport).endswith(".py"):
            raise InputError(f"--transport takes a Python file with {_WANTED}; not {transport}.")
        classes = classes_from_file(Path(transport), _BASES)
        wrong = f"{transport} must define {_WANTED}"
    else:
        classes = transport if isinstance(transport, Sequence) else [transport]
        wrong = f"`transport` takes a file, or {_WANTED}"
    found: list[list[Any]] = [
        [each for each in classes if isinstance(each, type) and issubclass(each, base)]
        for base in _BASES
    ]
    if not classes or sum(map(len, found)) != len(classes) or max(map(len, found)) > 1:
        names = ", ".join(getattr(each, "__name__", repr(each)) for each in classes)
        raise InputError(f"{wrong}; it has {names or 'none'}.")
    for own, base in zip(found, _BASES, strict=True):
        for each in own:
            require_change(each, base, "__init__")
    control, paths = (own[0] if own else None for own in found)
    return Scheme(control, paths)
