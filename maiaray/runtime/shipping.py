"""Users' classes on their way to machines that do not have their files."""

import pickle
import sys
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from maiaray.errors import HostError
from maiaray.usercode import place_of


def pack(content: object, classes: Iterable[type]) -> bytes:
    """With the code of the classes, and of whatever they use from modules in their folders."""
    from ray import cloudpickle

    folders = {place_of(each)[0].absolute().parent for each in classes}
    modules = [each for each in list(sys.modules.values()) if _is_in(each, folders)]
    for module in modules:
        cloudpickle.register_pickle_by_value(module)  # type: ignore[no-untyped-call]
    try:
        return bytes(cloudpickle.dumps(content))  # type: ignore[no-untyped-call]
    except (TypeError, pickle.PicklingError) as error:
        raise HostError(
            f"Your code cannot be sent to the actors: {error}. Keep such objects out of its "
            "globals, or use --actors none."
        ) from error
    finally:
        for module in {each.__name__: each for each in modules}.values():
            cloudpickle.unregister_pickle_by_value(module)  # type: ignore[no-untyped-call]


def unpack(packed: bytes) -> object:
    try:
        return pickle.loads(packed)
    except ImportError as error:
        raise HostError(
            f"Your code imports {error.name}, which an actor's machine lacks. Install it there."
        ) from error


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
