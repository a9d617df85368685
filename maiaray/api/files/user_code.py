"""Runs users' Python files where they lie, for the functions and classes that they define."""

import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from maiaray.errors import InputError
from maiaray.inputs.user_code import find_file, run_file
from maiaray.inputs.user_errors import beside, errors_explained

_POLICY = "__policy__"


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
