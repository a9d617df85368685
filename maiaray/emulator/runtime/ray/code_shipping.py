"""Users' classes on their way to machines that do not have their files."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from maiaray.errors import InputError
from maiaray.inputs.user_errors import place_of


@contextmanager
def with_their_code(ray: Any, classes: Iterable[type]) -> Iterator[None]:
    """Ray's calls then carry the classes' code, and what they use from modules in their folders."""
    places = {own: place_of(own)[0] for own in classes}
    roots = (_root_of(path.absolute().parent) for path in places.values())
    folders = {root for root in roots if root.name not in ("site-packages", "dist-packages")}
    modules = {each.__name__: each for each in list(sys.modules.values()) if _is_in(each, folders)}
    for module in modules.values():
        ray.cloudpickle.register_pickle_by_value(module)
    try:
        for own, path in places.items():
            try:
                ray.cloudpickle.dumps(own)
            except Exception as error:
                raise InputError(
                    f"{path}: {own.__name__} cannot be sent to the actors: {error}. Keep such "
                    "objects out of the globals that it uses, or run with --actors none."
                ) from error
        yield
    finally:
        for module in modules.values():
            ray.cloudpickle.unregister_pickle_by_value(module)


def _root_of(folder: Path) -> Path:
    """From where a module in that folder is imported, as part of a package or not."""
    is_package = (folder / "__init__.py").is_file() and str(folder.parent) in map(
        os.path.abspath, sys.path
    )
    return folder.parent if is_package and folder.name in sys.modules else folder


def _is_in(module: object, folders: set[Path]) -> bool:
    """Only what an import from one of the folders finds, which leaves out a .venv below it."""
    names = vars(module) if isinstance(module, ModuleType) else {}
    file, name = names.get("__file__"), names.get("__name__", "")
    top = name.partition(".")[0]
    if not isinstance(file, str) or top == "maiaray" or name not in sys.modules:
        return False
    path = Path(file).absolute()
    return any(
        path == folder / f"{top}.py" or path.is_relative_to(folder / top) for folder in folders
    )
