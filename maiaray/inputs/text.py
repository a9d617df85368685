"""Reading a text file as people and their editors save it."""

import gzip
import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path

from maiaray.errors import InputError

_GZIP_MARK = b"\x1f\x8b"
_CHUNK_BYTES = 2**20
# Past this, what packs far better than real data is taken for a gzip bomb.
_ANY_RATIO_BYTES = 2**28
_MOST_RATIO = 100
_WIDE = [f"utf_{bits}{order}" for bits in (16, 32) for order in ("", "_le", "_be")]


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """Return a file's text, with `\\n` line ends and no byte order mark.

    Reads UTF-8, UTF-16, UTF-32 and Windows-1252. Raises `InputError`, naming the file, if it
    cannot be read, is not text or is larger than `limit_bytes`.
    """
    return as_text(path, _read_bytes(os.fspath(path), limit_bytes))


def read_unpacked(path: str | os.PathLike[str], limit_bytes: int) -> bytes:
    """A file's bytes, or what they unpack to if they are gzip. The limit holds for both."""
    name = os.fspath(path)
    data = _read_bytes(name, limit_bytes)
    if not data.startswith(_GZIP_MARK):
        return data
    file, whole = io.BytesIO(data), io.BytesIO()
    try:
        for chunk in _chunks(name, gzip.GzipFile(fileobj=file), limit_bytes):
            whole.write(chunk)
            if whole.tell() > max(_ANY_RATIO_BYTES, _MOST_RATIO * file.tell()):
                raise InputError(
                    f"{name}: unpacks to more than {_MOST_RATIO} times its size. "
                    "If it is the right file, unpack it first."
                )
    except EOFError:
        raise InputError(f"{name}: the gzip data is cut short. Copy the file again.") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"{name}: the gzip data is damaged ({error}).") from None
    return whole.getvalue()


def as_text(path: str | os.PathLike[str], data: bytes) -> str:
    from charset_normalizer import from_bytes

    match = from_bytes(data, cp_isolation=["ascii", "utf_8", *_WIDE, "cp1252"]).best()
    if match is None or "\0" in (text := str(match)):
        raise InputError(f"{os.fspath(path)}: not a text file, or a damaged one. Save it as UTF-8.")
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    # Files joined end to end have a byte order mark at the start of each.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")


def check_size(path: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise InputError(
            f"{path}: larger than the limit of {limit_bytes:,} bytes. Is it the right file?"
        )


def check_lines(path: str, text: str, most: int, longest: int) -> None:
    """Before any line is split, which takes far more memory than its text."""
    if text.count("\n") > most:
        raise InputError(f"{path}: has more than {most:,} lines. Use a part of it.")
    start = 0
    while len(text) - start > longest:
        if (end := text.rfind("\n", start, start + longest + 1)) < 0:
            line = text.count("\n", 0, start) + 1
            raise InputError(f"{path}, line {line}: is longer than {longest:,} letters.")
        start = end + 1


def _read_bytes(path: str, limit_bytes: int) -> bytes:
    # Unlike `join`, this never holds the data twice.
    whole = io.BytesIO()
    try:
        with Path(path).open("rb") as file:
            check_size(path, os.fstat(file.fileno()).st_size, limit_bytes)
            whole.writelines(_chunks(path, file, limit_bytes))
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder, not a file.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"{path!r} is not a valid file name.") from None
    return whole.getvalue()


def _chunks(path: str, file: io.BufferedIOBase, limit_bytes: int) -> Iterator[bytes]:
    """Pipes and gzip report no size, so the limit is checked on the way."""
    size_bytes = 0
    while chunk := file.read(_CHUNK_BYTES):
        check_size(path, size_bytes := size_bytes + len(chunk), limit_bytes)
        yield chunk
