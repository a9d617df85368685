"""What `--transport` names: a user's congestion control, path choice, or both."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from maiaray.api.files.user_code import classes_from_file
from maiaray.api.options.shared import Transport
from maiaray.emulator.fabric.congestion_api import CongestionControl, PathChoice, Scheme
from maiaray.errors import InputError
from maiaray.inputs.user_errors import require_change

_BASES = (CongestionControl, PathChoice)
_WANTED = "a subclass of maiaray.CongestionControl, one of maiaray.PathChoice, or one of each"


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
