"""Reading a text file as people and their editors save it."""

import codecs
import gzip
import io
import os
import zlib
from pathlib import Path

from maiaray.errors import InputError

# UTF-32 comes first, because its little-endian mark starts with UTF-16's.
_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """Return a file's text, with `\\n` line ends and no byte order mark.

    Reads UTF-8, UTF-16, UTF-32 and Windows-1252. Raises `InputError`, naming the file, if it
    cannot be read, is not text or is larger than `limit_bytes`.
    """
    return as_text(path, _read_bytes(os.fspath(path), limit_bytes))


def read_unpacked(path: str | os.PathLike[str], limit_bytes: int) -> bytes:
    """A file's bytes, or what they unpack to if they are gzip. The limit holds for both."""
    data = _read_bytes(os.fspath(path), limit_bytes)
    if not data.startswith(b"\x1f\x8b"):
        return data
    try:
        data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(limit_bytes + 1)
    except (EOFError, OSError, zlib.error) as error:
        raise InputError(f"{os.fspath(path)}: the gzip data is damaged: {error}.") from None
    if len(data) > limit_bytes:
        raise InputError(
            f"{os.fspath(path)}: unpacks to more than the limit of {limit_bytes:,} bytes."
        )
    return data


def as_text(path: str | os.PathLike[str], data: bytes) -> str:
    for encoding in likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    raise InputError(f"{os.fspath(path)}: not a text file, or a damaged one. Save it as UTF-8.")


def _read_bytes(path: str, limit_bytes: int) -> bytes:
    try:
        with Path(path).open("rb") as file:
            # Pipes report no size, so the limit is found by reading past it.
            data = file.read(limit_bytes + 1)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder, not a file.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"{path!r} is not a valid file name.") from None
    if len(data) > limit_bytes:
        raise InputError(
            f"{path}: larger than the limit of {limit_bytes:,} bytes. Is it the right file?"
        )
    return data


def likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return (encoding,)
    # Without a mark, UTF-16 shows in the zero half of a leading ASCII character.
    if data[1:2] == b"\0":
        return ("utf-16-le",)
    if data[:1] == b"\0":
        return ("utf-16-be",)
    return ("utf-8", "cp1252")
