"""Files that appear whole or not at all."""

import errno
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from maiaray.errors import HostError, InputError


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path`."""
    draft = path.parent / f".draft-{secrets.token_hex(4)}"
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a plain file. Choose another with --out.")
        path.parent.mkdir(parents=True, exist_ok=True)
        yield draft
        draft.replace(path)
    except OSError as error:
        kind = HostError if error.errno in (errno.ENOSPC, errno.EDQUOT) else InputError
        reason = os.strerror(error.errno) if error.errno else error
        raise kind(f"Cannot write {path}: {reason}. Choose another place with --out.") from error
    finally:
        with suppress(OSError):
            draft.unlink()
