"""A log's bytes: unpacked, within the limits, and for text in UTF-8."""

import io
import os
import re
from collections.abc import Iterator

from maiaray.errors import InputError
from maiaray.inputs.text import CHUNK_BYTES, GZIP_MARK, decoded, joined, opened, unpacked
from maiaray.serving.requests import MOST_REQUESTS
from maiaray.systems.units import format_bytes

# Arrow's strings have 32-bit offsets.
MOST_BYTES = 2**31
LONGEST_LINE_BYTES = 2**26
# Leaves room for a blank line after each record.
MOST_LINES = 2 * MOST_REQUESTS + 1000
PARQUET_MARK = b"PAR1"

_JSON_ARRAY = re.compile(rb"[\s\0\xef\xbb\xbf\xfe\xff]{0,99}\[")


def read_bytes(path: str) -> bytes:
    with opened(path) as file:
        check_size(path, os.fstat(file.fileno()).st_size)
        data = joined(_chunks(path, file))
    return unpacked(path, data, lambda file: _chunks(path, file))


def as_utf8(path: str, data: bytes) -> bytes:
    """The same text with `\\n` line ends and no byte order marks."""
    if not data.isascii() or b"\0" in data:
        data = _decoded(path, data).encode()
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
    if (text := decoded(data)) is None:
        raise InputError(
            f"{path}: neither text nor Parquet, or damaged. Save it as CSV or JSON lines in UTF-8."
        )
    return text


def _chunks(path: str, file: io.BufferedIOBase) -> Iterator[bytes]:
    """Pipes and gzip report no size, so the limits are checked on the way."""
    chunk = file.read(CHUNK_BYTES)
    has_lines = not (chunk.startswith((GZIP_MARK, PARQUET_MARK)) or _JSON_ARRAY.match(chunk))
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
        chunk = file.read(CHUNK_BYTES)
