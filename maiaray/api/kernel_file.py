"""Runs users' Python files: kernels, algorithms for collectives, policies and transports."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any, TypeVar

from maiaray.errors import InputError
from maiaray.lang import Kernel
from maiaray.systems import System, load_system
from maiaray.systems.settings import USER_TAG
from maiaray.user_code import find_file, run_file
from maiaray.user_errors import beside, errors_explained

T = TypeVar("T")

_POLICY = "__policy__"


def build_from_file(
    file: Path, system: System, arguments: Mapping[str, object]
) -> tuple[Kernel, dict[str, object]]:
    """Call the file's `build` with those arguments that it names, and return the others too."""
    path = _find(file)
    with running_users_code(file):
        build = run_file(path, "__kernel__").get("build")
        if not callable(build):
            raise InputError(f"{file} has no function build(system) that returns a Kernel.")
        named = list(inspect.signature(build).parameters)[1:]
        kernel = build(system, **{name: arguments[name] for name in named if name in arguments})
    if not isinstance(kernel, Kernel):
        raise InputError(f"build() in {file} returns {type(kernel).__name__}, not a Kernel.")
    if _ignores(kernel.system, system):
        raise InputError(
            f"build() in {file} does not pass its `system` on to Kernel(system), so --system, "
            "--set and --profile would do nothing."
        )
    others = {name: value for name, value in arguments.items() if name not in named}
    known = [*named, *(each.name for each in kernel._draft.parameters)]
    if unknown := others.keys() - set(known):
        listed = f"There are {', '.join(known)}." if known else "There are none."
        raise InputError(f"{file} has no argument or parameter named {min(unknown)!r}. {listed}")
    return kernel, others


def read_tuning(file: Path) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Its `TUNED` and `TIMED`, and the arguments of its `build` with their defaults."""
    with running_users_code(file):
        names = run_file(_find(file), "__kernel__")
        if not callable(names.get("build")):
            raise InputError(f"{file} has no function build(system) that returns a Kernel.")
        tuned, timed = names.get("TUNED", {}), names.get("TIMED", {})
        if not (isinstance(tuned, dict) and isinstance(timed, dict)):
            raise InputError(f"TUNED and TIMED in {file} are dicts, by the names of arguments.")
        _, *named = inspect.signature(names["build"]).parameters.values()
        values = {name: [own] if isinstance(own, str) else list(own) for name, own in tuned.items()}
    return values, timed, {each.name: each.default for each in named}


def _ignores(used: System, given: System) -> bool:
    """A kernel may name its own system, or change the given one, but must keep what was asked."""
    default = load_system()
    values = {each.key: each.text for each in used.parameters}
    return (
        given.name not in (default.name, used.name)
        or given.profile not in (default.profile, used.profile)
        or any(
            each.tag == USER_TAG and values.get(each.key) != each.text for each in given.parameters
        )
    )


def function_from_file(file: Path, name: str) -> Callable[..., None]:
    with running_users_code(file):
        function: Callable[..., None] | None = run_file(_find(file), "__algorithm__").get(name)
    if not callable(function):
        raise InputError(f"{file} has no function {name}(c).")
    return function


def classes_from_file(file: Path, base: type | tuple[type, ...]) -> list[Any]:
    """The subclasses that it defines itself."""
    with running_users_code(file):
        names = run_file(_find(file).absolute(), _POLICY)
    classes = [each for each in names.values() if isinstance(each, type) and issubclass(each, base)]
    return list(dict.fromkeys(each for each in classes if each.__module__ == _POLICY))


def class_from_file(file: Path, base: type[T]) -> type[T]:
    """The one subclass that it defines."""
    own: list[type[T]] = classes_from_file(file, base)
    if len(own) != 1:
        raise InputError(
            f"{file} must define one subclass of maiaray.{base.__name__}, not {len(own)}."
        )
    return own[0]


def _find(file: Path) -> Path:
    path = find_file(file)
    if path.suffix != ".py":
        raise InputError(
            f"{file} is not a kernel: those are Python files that end in .py. "
            "Workload files end in .yaml."
        )
    return path


def running_users_code(file: Path) -> AbstractContextManager[None]:
    return running_code_from(_find(file))


@contextmanager
def running_code_from(path: Path) -> Iterator[None]:
    """Its neighbours can be imported, and what it prints stays out of a JSON result."""
    folder = str(path.absolute().parent)
    sys.path.insert(0, folder)
    try:
        with errors_explained(str(path), beside(path)):
            yield
    finally:
        sys.path.remove(folder)
