"""Which maiaray this is. Actors and their driver must run the very same."""

import hashlib
from collections.abc import Iterable
from functools import cache
from glob import glob
from importlib.metadata import version
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_ABOVE_THE_EMULATOR = ("analysis/", "api/", "cli/", "fidelity/", "replays/", "serving/", "torch/")


@cache
def release() -> str:
    """The version and a hash of the source, since two checkouts may differ under one version."""
    return f"{version('maiaray')} (source {_hash_of(_sources())[:8]})"


@cache
def emulator_version() -> str:
    """A hash of all source that an emulated time can depend on."""
    below = [each for each in _sources() if not each.startswith(_ABOVE_THE_EMULATOR)]
    return _hash_of([*below, *(each for each in _sources() if each.startswith("serving/costs/"))])


@cache
def _sources() -> list[str]:
    # As text, since sorting and taking apart so many paths took a tenth of a short replay.
    return sorted(glob("**/*.py", root_dir=_PACKAGE, recursive=True))  # noqa: PTH207


def _hash_of(files: Iterable[str]) -> str:
    return hashlib.sha256(b"".join((_PACKAGE / each).read_bytes() for each in files)).hexdigest()
