"""Reading a text file as people and their editors save it."""

import gzip
import io
import os
import zlib
from pathlib import Path

from maiaray.errors import InputError

_CAUSES = {FileNotFoundError: "no such file", IsADirectoryError: "is a folder, not a file"}
# Past this, what packs far better than real data is taken for a gzip bomb.
_ANY_RATIO_BYTES = 2**28
_MOST_RATIO = 100
_WIDE = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_ENCODINGS = ["utf-8", "utf-8-sig", *_WIDE, "cp1252"]


def read_text(path: str | os.PathLike[str], limit_bytes: int) -> str:
    """A file's text, with `\\n` line ends and no byte order mark, or else an `InputError`."""
    return as_text(path, read_unpacked(path, limit_bytes))


def read_unpacked(path: str | os.PathLike[str], limit_bytes: int) -> bytes:
    """A file's bytes, or what they unpack to if they are gzip. The limit holds for both."""
    try:
        with Path(path).open("rb") as file:
            check_size(path, os.fstat(file.fileno()).st_size, limit_bytes)
            packed = io.BytesIO(data := _read_all(path, file, limit_bytes))
        if data.startswith(b"\x1f\x8b"):
            return _read_all(path, gzip.GzipFile(fileobj=packed), limit_bytes, packed)
        return data
    except EOFError:
        cause = "the gzip data is cut short. Copy the file again"
    except (gzip.BadGzipFile, zlib.error) as error:
        cause = f"the gzip data is damaged ({error})"
    except OSError as error:
        cause = _CAUSES.get(type(error), f"cannot be read: {error.strerror}")
    except ValueError:
        raise InputError(f"{os.fspath(path)!r} is not a valid file name.") from None
    raise InputError(f"{path}: {cause}.")


def as_text(path: str | os.PathLike[str], data: bytes) -> str:
    from chardet import detect

    encoding = detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    try:
        text = data.decode(encoding or "cp1252")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{os.fspath(path)}: not a text file, or a damaged one. Save it as UTF-8.")
    text = text.replace("\r\n", "\n").replace("\r", "\n").removesuffix("\x1a")
    # Files joined end to end have a byte order mark at the start of each.
    return text.lstrip("\ufeff").replace("\n\ufeff", "\n")


def check_size(path: object, size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        raise InputError(f"{path}: larger than the limit of {limit_bytes:,} bytes.")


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


def _read_all(
    path: object, file: io.BufferedIOBase, limit_bytes: int, packed: io.BytesIO | None = None
) -> bytes:
    """Pipes and gzip report no size, so the limits are checked on the way."""
    whole = io.BytesIO()
    while whole.write(file.read(2**20)):
        check_size(path, whole.tell(), limit_bytes)
        if packed and whole.tell() > max(_ANY_RATIO_BYTES, _MOST_RATIO * packed.tell()):
            cause = f"unpacks to more than {_MOST_RATIO} times its size, so unpack it"
            raise InputError(f"{path}: {cause}.")
    return whole.getvalue()
