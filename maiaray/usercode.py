"""Failures in users' Python, shown at their own file and line in whichever process they arise."""

import traceback
from pathlib import Path
from types import FunctionType

from maiaray.errors import InputError


def origin(error: BaseException, folder: str) -> tuple[str, int] | None:
    """The user's own line that is nearest to where an error arose."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return error.filename, error.lineno
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        is_own = str(Path(frame.filename).absolute().parent) == folder
        if is_own and frame.lineno and not frame.filename.startswith("<frozen"):
            return frame.filename, frame.lineno
    return None


def explained(error: BaseException, path: Path, line: int = 0) -> InputError:
    """`path` is the user's file. Its neighbours count as theirs too."""
    found = origin(error, str(path.absolute().parent)) or ([path, line] if line else [path])
    where = ":".join(map(str, found))
    cause = error.msg if isinstance(error, SyntaxError) else error
    return InputError(f"{where}: {type(error).__name__}: {cause}")


def place_of(own: type, *methods: str) -> tuple[Path, int]:
    """Where a class defines the first of these that it does, or else any method."""
    codes = [
        member.__code__
        for each in own.__mro__
        if not each.__module__.startswith("maiaray.")
        for member in (*map(vars(each).get, methods), *vars(each).values())
        if isinstance(member, FunctionType)
    ]
    return (Path(codes[0].co_filename), codes[0].co_firstlineno) if codes else (Path(), 0)


def require_change(own: type, base: type, *also: str) -> None:
    """A subclass that replaces none of the public methods has most likely misspelt one."""
    methods = [*(name for name in vars(base) if not name.startswith("_")), *also]
    if own is not base and all(getattr(own, name) is getattr(base, name) for name in methods):
        raise InputError(
            f"{own.__name__} changes nothing: it defines none of {', '.join(methods)}."
        )
