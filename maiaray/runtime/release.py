"""Which maiaray this is. Actors and their driver must run the very same."""

import hashlib
from functools import cache
from importlib.metadata import version
from pathlib import Path


@cache
def release() -> str:
    """The version and a hash of the source, since two checkouts may differ under one version."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for file in sorted(package.rglob("*.py")):
        digest.update(file.read_bytes())
    return f"{version('maiaray')} (source {digest.hexdigest()[:8]})"
