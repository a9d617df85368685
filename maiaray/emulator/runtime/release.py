"""Which maiaray this is. Actors and their driver must run the very same."""

import hashlib
import os
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

_PACKAGE = str(Path(__file__).parents[2])
_ABOVE_THE_EMULATOR = ("analysis/", "api/", "cli/", "studies/", "replays/", "serving/", "torch/")
_USED_BY_COSTS = ("serving/costs/", "serving/workload/requests.py")
_SOURCE_ENDINGS = (".py", ".pxd")


@cache
def release() -> str:
    """The version and a hash of the source, since two checkouts may differ under one version."""
    return f"{version('maiaray')} (source {_hash_of(_sources())[:8]})"


@cache
def emulator_version() -> str:
    """A hash of all source that an emulated time can depend on."""
    return _hash_of(filter(affects_costs, _sources()))


def affects_costs(source: str) -> bool:
    return source.startswith(_USED_BY_COSTS) or not source.startswith(_ABOVE_THE_EMULATOR)


@cache
def _sources() -> list[str]:
    # As text, since making and taking apart so many paths takes a tenth of a short replay.
    found = []
    for folder, inner, names in os.walk(_PACKAGE):
        inner[:] = [each for each in inner if each != "__pycache__"]
        prefix = f"{folder}/"[len(_PACKAGE) + 1 :]
        found += [
            prefix + each for each in names if each.endswith(_SOURCE_ENDINGS) and each[0] != "."
        ]
    return sorted(found)


def _hash_of(files: Iterable[str]) -> str:
    whole = hashlib.sha256()
    for each in files:
        with open(f"{_PACKAGE}/{each}", "rb", buffering=0) as file:  # noqa: PTH123
            whole.update(file.read())
    return whole.hexdigest()
