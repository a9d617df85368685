"""A log's bytes: unpacked, within the limits, and for text in UTF-8."""

import gzip
import io
import os
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from maiaray.errors import InputError
from maiaray.serving.requests import MOST_REQUESTS
from maiaray.systems.units import format_bytes
from maiaray.textfile import likely_encodings

# Arrow's strings have 32-bit offsets.
MOST_BYTES = 2**31
LONGEST_LINE_BYTES = 2**26
# Leaves room for a blank line after each record.
MOST_LINES = 2 * MOST_REQUESTS + 1000
# Past this, what packs far better than a log is taken for a gzip bomb.
ANY_RATIO_BYTES = 2**28
PARQUET_MARK = b"PAR1"

_GZIP_MARK = b"\x1f\x8b"
_CHUNK_BYTES = 2**20
_MOST_RATIO = 100
_JSON_ARRAY = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]{0,99}\[")


def read_bytes(path: str) -> bytes:
    try:
        with Path(path).open("rb") as file:
            check_size(path, os.fstat(file.fileno()).st_size)
            data = _joined(_chunks(path, file))
    except FileNotFoundError:
        raise InputError(f"{path}: no such file.") from None
    except IsADirectoryError:
        raise InputError(f"{path}: is a folder, not a file.") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}.") from None
    except ValueError:
        raise InputError(f"{path!r} is not a valid file name.") from None
    return _unpacked(path, data) if data.startswith(_GZIP_MARK) else data


def as_utf8(path: str, data: bytes) -> bytes:
    """The same text with `\\n` line ends and no byte order marks."""
    if not data.isascii() or b"\0" in data:
        # Files joined end to end have a mark at the start of each.
        data = _decoded(path, data).lstrip("\ufeff").replace("\n\ufeff", "\n").encode()
        check_size(path, len(data))
    if b"\r" in data:
        data = data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")
    return data.removesuffix(b"\x1a")


def check_size(path: str, size_bytes: int) -> None:
    if size_bytes >= MOST_BYTES:
        raise InputError(
            f"{path}: reaches the limit of {format_bytes(MOST_BYTES)}, unpacked. Use a part of it."
        )


def check_count(path: str, records: int) -> None:
    if records > MOST_REQUESTS:
        raise InputError(f"{path}: has more than {MOST_REQUESTS:,} requests. Use a part of it.")


def _decoded(path: str, data: bytes) -> str:
    for encoding in likely_encodings(data):
        try:
            text = data.decode(encoding)
        except UnicodeDecodeError:
            continue
        if "\0" not in text:
            return text
    raise InputError(
        f"{path}: neither text nor Parquet, or damaged. Save it as CSV or JSON lines in UTF-8."
    )


def _unpacked(path: str, packed: bytes) -> bytes:
    file, whole = io.BytesIO(packed), io.BytesIO()
    try:
        for chunk in _chunks(path, gzip.GzipFile(fileobj=file)):
            whole.write(chunk)
            if whole.tell() > max(ANY_RATIO_BYTES, _MOST_RATIO * file.tell()):
                raise InputError(
                    f"{path}: unpacks to more than {_MOST_RATIO} times its size. "
                    "If it is a log, unpack it first."
                )
        return whole.getvalue()
    except EOFError:
        raise InputError(f"{path}: the gzip data is cut short. Copy the file again.") from None
    except (OSError, zlib.error) as error:
        raise InputError(f"{path}: the gzip data is damaged ({error}).") from None


def _joined(chunks: Iterator[bytes]) -> bytes:
    # Unlike `join`, this never holds the data twice.
    whole = io.BytesIO()
    whole.writelines(chunks)
    return whole.getvalue()


def _chunks(path: str, file: io.BufferedIOBase) -> Iterator[bytes]:
    """Pipes and gzip report no size, so the limits are checked on the way."""
    chunk = file.read(_CHUNK_BYTES)
    has_lines = not (chunk.startswith((_GZIP_MARK, PARQUET_MARK)) or _JSON_ARRAY.match(chunk))
    size_bytes = lines = line_bytes = 0
    while chunk:
        size_bytes += len(chunk)
        check_size(path, size_bytes)
        if has_lines:
            end = b"\n" if b"\n" in chunk else b"\r"
            first = chunk.find(end)
            line_bytes += len(chunk) if first < 0 else first
            if line_bytes > LONGEST_LINE_BYTES:
                raise InputError(
                    f"{path}, line {lines + 1}: longer than the limit of "
                    f"{format_bytes(LONGEST_LINE_BYTES)}. Is it the right file?"
                )
            if first >= 0:
                line_bytes = len(chunk) - chunk.rfind(end) - 1
                lines += chunk.count(end)
            if lines > MOST_LINES:
                raise InputError(f"{path}: has more than {MOST_LINES:,} lines. Use a part of it.")
        yield chunk
        chunk = file.read(_CHUNK_BYTES)
