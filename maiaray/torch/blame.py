"""Finds the user's own line in a stack."""

import re
import sysconfig
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from maiaray.errors import InputError, MaiarayError

Line = tuple[str, int]

_OURS = f"{Path(__file__).parents[1]}/"
_EXAMPLES = f"{_OURS}workloads/"
_TORCH = f"{Path(torch.__file__).parent}/"
_INSTALLED = tuple(f"{sysconfig.get_path(each)}/" for each in ("stdlib", "purelib", "platlib"))
_FRAME = re.compile(r'File "(.+?)", line (\d+)')


def line_in(stack_trace: str) -> Line:
    """The innermost line of the model's own code, which may be a library's; or else PyTorch's."""
    lines = _not_ours([(file, int(line)) for file, line in _FRAME.findall(stack_trace)])
    return _innermost(lines, [(_TORCH,)])


def is_users_file(file: str) -> bool:
    return bool(_not_ours([(file, 0)])) and not file.startswith((_TORCH, *_INSTALLED))


@contextmanager
def users_code(*entry: Line) -> Iterator[None]:
    """`entry` is blamed if the code cannot even be called."""
    try:
        yield
    except MaiarayError:
        raise
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        lines = [*entry, *_not_ours([(each.filename, each.lineno or 0) for each in frames])]
        file, line = _innermost(lines, [(_TORCH, *_INSTALLED), (_TORCH, _INSTALLED[0])])
        cause = str(error).strip().partition("\n")[0]
        if "DataDependent" in type(error).__name__:
            cause = "Python depends on a tensor's values here, which torch.export cannot trace."
        raise InputError(f"{file}:{line}: {type(error).__name__}: {cause}") from error


def _not_ours(lines: Sequence[Line]) -> list[Line]:
    return [
        (file, line)
        for file, line in lines
        if file.startswith(_EXAMPLES) or not file.startswith((_OURS, "<eval_with_key>", "<frozen"))
    ]


def _innermost(lines: Sequence[Line], avoided: Sequence[tuple[str, ...]]) -> Line:
    """Outside the first set of folders that leaves any."""
    for folders in (*avoided, ()):
        for file, line in reversed(lines):
            if not file.startswith(folders):
                return file.removeprefix(f"{Path.cwd()}/"), line
    return "<unknown>", 0
