"""A kernel's file: its `build`, and what it says may be tuned."""

import inspect
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from maiaray.api.files.user_code import running_users_code
from maiaray.errors import InputError
from maiaray.inputs.user_code import find_file, run_file
from maiaray.lang import Kernel
from maiaray.systems import System, load_system
from maiaray.systems.settings import USER_TAG


def build_from_file(
    file: Path, system: System, arguments: Mapping[str, object]
) -> tuple[Kernel, dict[str, object]]:
    """Call the file's `build` with those arguments that it names, and return the others too."""
    with running_users_code(file):
        build = _run(file)["build"]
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
        names = _run(file)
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


def _run(file: Path) -> dict[str, Any]:
    """What it defines, which includes a `build`."""
    path = find_file(file)
    if path.suffix != ".py":
        raise InputError(
            f"{file} is not a kernel: those are Python files that end in .py. "
            "Workload files end in .yaml."
        )
    names = run_file(path, "__kernel__")
    if not callable(names.get("build")):
        raise InputError(f"{file} has no function build(system) that returns a Kernel.")
    return names
