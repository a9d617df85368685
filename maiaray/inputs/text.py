"""Reading a text file as people and their editors save it."""

import codecs
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from maiaray.errors import InputError

GZIP_MARK = b"\x1f\x8b"
CHUNK_BYTES = 2**20

# Past this, what packs far better than real data is taken for a gzip bomb.
_ANY_RATIO_BYTES = 2**28
_MOST_RATIO = 100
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
    name = os.fspath(path)
    data = _read_bytes(name, limit_bytes)
    return unpacked(name, data, lambda file: _chunks(name, file, limit_bytes))


def as_text(path: str | os.PathLike[str], data: bytes) -> str:
    if (text := decoded(data)) is None:
        raise InputError(f"{os.fspath(path)}: not a text file, or a damaged one. Save it as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")


def decoded(data: bytes) -> str | None:
    """Without byte order marks. None if it is no text."""
    for encoding in _likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            # Files joined end to end have a mark at the start of each.
            return text.lstrip("\ufeff").replace("\n\ufeff", "\n")
    return None


@contextmanager
def opened(path: str) -> Iterator[io.BufferedReader]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder, not a file.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"{path!r} is not a valid file name.") from None


def joined(chunks: Iterator[bytes]) -> bytes:
    # Unlike `join`, this never holds the data twice.
    whole = io.BytesIO()
    whole.writelines(chunks)
    return whole.getvalue()


def unpacked(
    path: str, data: bytes, chunks: Callable[[io.BufferedIOBase], Iterator[bytes]]
) -> bytes:
    """As it is, unless it is gzip. `chunks` reads a stream within the caller's limits."""
    if not data.startswith(GZIP_MARK):
        return data
    file, whole = io.BytesIO(data), io.BytesIO()
    try:
        for chunk in chunks(gzip.GzipFile(fileobj=file)):
            whole.write(chunk)
            if whole.tell() > max(_ANY_RATIO_BYTES, _MOST_RATIO * file.tell()):
                raise InputError(
                    f"{path}: unpacks to more than {_MOST_RATIO} times its size. "
                    "If it is the right file, unpack it first."
                )
    except EOFError:
        raise InputError(f"{path}: the gzip data is cut short. Copy the file again.") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"{path}: the gzip data is damaged ({error}).") from None
    return whole.getvalue()


def _read_bytes(path: str, limit_bytes: int) -> bytes:
    with opened(path) as file:
        _check_size(path, os.fstat(file.fileno()).st_size, limit_bytes)
        return joined(_chunks(path, file, limit_bytes))


def _chunks(path: str, file: io.BufferedIOBase, limit_bytes: int) -> Iterator[bytes]:
    """Pipes and gzip report no size, so the limit is checked on the way."""
    size_bytes = 0
    while chunk := file.read(CHUNK_BYTES):
        _check_size(path, size_bytes := size_bytes + len(chunk), limit_bytes)
        yield chunk


def _check_size(path: str, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise InputError(
            f"{path}: larger than the limit of {limit_bytes:,} bytes. Is it the right file?"
        )


def _likely_encodings(data: bytes) -> tuple[str, ...]:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return (encoding,)
    # Without a mark, UTF-16 shows in the zero half of a leading ASCII character.
    if data[1:2] == b"\0":
        return ("utf-16-le",)
    if data[:1] == b"\0":
        return ("utf-16-be",)
    return ("utf-8", "cp1252")
