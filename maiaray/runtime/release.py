"""Which maiaray this is. Actors and their driver must run the very same."""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
_ABOVE_THE_EMULATOR = ("analysis", "api", "cli", "serving")


@cache
def release() -> str:
    """The version and a hash of the source, since two checkouts may differ under one version."""
    return f"{version('maiaray')} (source {_hash_of(_PACKAGE.rglob('*.py'))[:8]})"


@cache
def emulator_version() -> str:
    """A hash of all source that an emulated time can depend on."""
    files = [each for each in _PACKAGE.rglob("*.py") if _folder(each) not in _ABOVE_THE_EMULATOR]
    return _hash_of([*files, *(_PACKAGE / "serving/costs").glob("*.py")])


def _folder(file: Path) -> str:
    return file.relative_to(_PACKAGE).parts[0]


def _hash_of(files: Iterable[Path]) -> str:
    return hashlib.sha256(b"".join(each.read_bytes() for each in sorted(files))).hexdigest()
