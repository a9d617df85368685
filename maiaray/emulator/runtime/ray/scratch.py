"""Private temporary folders whose paths are short enough to hold Unix sockets."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maiaray.errors import HostError

# macOS allows a socket path 103 bytes. Ray adds 64 to the folder, and the folder's name 17.
_LONGEST_PARENT_BYTES = 22


def make_scratch_folder(within: str | None = None) -> Path:
    """One that only this user can enter."""
    try:
        parent = tempfile.gettempdir()
        if len(os.fsencode(parent)) > _LONGEST_PARENT_BYTES:
            parent = "/tmp"
        return Path(tempfile.mkdtemp(prefix="maiaray-", dir=within or parent))
    except OSError as error:
        raise HostError(
            f"Cannot make a temporary folder: {error}. Set TMPDIR to a writable folder "
            f"whose path has at most {_LONGEST_PARENT_BYTES} characters."
        ) from error


@contextmanager
def scratch_folder(within: str | None = None) -> Iterator[Path]:
    folder = make_scratch_folder(within)
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
