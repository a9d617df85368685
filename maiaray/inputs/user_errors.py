"""Failures in users' Python, shown at their own file and line in whichever process they arise."""

import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import FunctionType

from maiaray.errors import InputError, MaiarayError, ProgramError, UserCodeError

IsOwn = Callable[[str], bool]


def beside(path: Path) -> IsOwn:
    """A file's neighbours count as the user's too."""
    folder = path.absolute().parent
    return lambda file: not file.startswith("<frozen") and Path(file).absolute().parent == folder


@contextmanager
def errors_explained(path: str, is_own: IsOwn) -> Iterator[None]:
    """An error names the nearest line in a file that `is_own`. Prints stay out of a JSON result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except ProgramError as error:
        if error.finding.file is not None or error.finding.kind == "unsuited":
            raise
        source = origin_of(error, is_own) or (path, 1)
        message = "{}:{}: {}".format(*source, error)
        raise ProgramError(message, kind=error.finding.kind, source=source) from error
    except MaiarayError:
        raise
    except (Exception, SystemExit) as error:
        raise explained(error, is_own, path) from error


def explained(error: BaseException, is_own: IsOwn, *otherwise: object) -> UserCodeError:
    """`otherwise` is the file, and perhaps the line, to name if no frame is the user's."""
    where = ":".join(map(str, origin_of(error, is_own) or otherwise))
    cause = error.msg if isinstance(error, SyntaxError) else error
    return UserCodeError(f"{where}: {type(error).__name__}: {cause}")


def origin_of(error: BaseException, is_own: IsOwn) -> tuple[str, int] | None:
    """The innermost of the user's lines."""
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        return error.filename, error.lineno
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if is_own(frame.filename) and frame.lineno:
            return frame.filename, frame.lineno
    return None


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
        path, line = place_of(own)
        where = f"{path}:{line}: " * bool(line)
        raise InputError(
            f"{where}{own.__name__} changes nothing: it defines none of {', '.join(methods)}."
        )
