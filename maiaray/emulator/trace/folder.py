"""A run's folder, which no later run overwrites."""

import errno
import os
import re
import secrets
import time
import zlib
from itertools import count
from pathlib import Path

from maiaray.errors import HostError, InputError

RESERVE = "reserve"
"""A file that claims the folder. Deleting it frees the space to close the tables on a full disk."""
JOURNAL = "launches.jsonl"
"""Until run.json lists the launches: a line for each one's start, and one for its end."""

_ATTEMPT = re.compile(r"attempt-[0-9]+")


def claim_folder(chosen: str | os.PathLike[str] | None, command: str) -> Path:
    fresh = f"{time.strftime('%Y%m%d-%H%M%S')}-{command}-{secrets.token_hex(4)}"
    # Arrow expands ~ in any case. Unlike pathlib's, this does not raise for an unknown user.
    folder = Path("runs", fresh) if chosen is None else Path(os.path.expanduser(chosen))  # noqa: PTH111
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if _own_files(folder):
            raise FileExistsError
        (folder / RESERVE).touch(exist_ok=False)
    except FileExistsError:
        raise InputError(
            f"{folder} already holds something, and a run never overwrites. "
            "Give --out a new or empty folder."
        ) from None
    except OSError as error:
        kind = HostError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        raise kind(
            f"Cannot make the run's folder {folder}: {error.strerror}. Choose another with --out."
        ) from error
    return folder


def set_aside(folder: Path) -> None:
    """Move a failed run into `attempt-N`, so that the next can have its folder."""
    aside = next(path for n in count(1) if not (path := folder / f"attempt-{n}").exists())
    try:
        aside.mkdir()
        for file in _own_files(folder):
            file.rename(aside / file.name)
    except OSError as error:
        raise HostError(f"Cannot move the failed run into {aside}: {error.strerror}.") from error


def checksum_of(path: Path) -> int:
    """Arrow has none of its own, and would read many a changed byte as another number."""
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _own_files(folder: Path) -> list[Path]:
    return [each for each in folder.iterdir() if not _ATTEMPT.fullmatch(each.name)]
