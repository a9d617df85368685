"""Finding the table in JSON lines or a JSON array."""

import json
import re
from array import array
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from maiaray.errors import InputError
from maiaray.serving.logs.names import Meaning, find_layout, may_be_read
from maiaray.serving.logs.source import check_count
from maiaray.serving.logs.table import Cells, Column, Table, no_requests
from maiaray.systems.units import quote

_GAP = r"(?:\s++|(?:#|//|```).*+)*+"
_START = re.compile(_GAP.encode() + rb'(?:\{\s*+["\'}]|\[\s*+[{\]])')
_SKIP = re.compile(_GAP)
_SAMPLE_BYTES = 2**16
_MOST_KEYS = 1000


class _Number(str):
    """A JSON number with a fraction, as written: a float cannot hold an epoch's nanoseconds."""


_TYPES = {
    frozenset(): pa.int64(),
    frozenset({int}): pa.int64(),
    frozenset({_Number}): pa.float64(),
    frozenset({int, _Number}): pa.float64(),
    frozenset({str}): pa.string(),
    frozenset({bool}): pa.bool_(),
    frozenset({list}): pa.list_(pa.int64()),
}


def is_json(data: bytes) -> bool:
    return _START.match(data) is not None


def read_objects(path: str, data: bytes) -> Table:
    found, lines = _read_regular(path, data) or _read_irregular(path, data)
    if not lines:
        raise no_requests(path)
    names = list(found)
    where = f"{path}, line {lines[0]}"
    layout = find_layout(names, where)

    def locate(record: int) -> str:
        return f"{path}, line {lines[record]}"

    columns = {}
    for meaning, place in layout.places.items():
        name, cells = names[place], found[names[place]]
        if isinstance(cells, list):
            cells.extend([None] * (len(lines) - len(cells)))
            cells = _as_cells(cells, name, meaning, locate)
        columns[meaning] = Column(name, cells, locate)
    return Table(columns, layout, where)


def _read_regular(path: str, data: bytes) -> tuple[dict[str, Cells], Sequence[int]] | None:
    """Reads one object a line, all like the first few, and declines anything else."""
    count = data.count(b"\n") + (not data.endswith(b"\n"))
    if not data.startswith(b"{") or data.count(b"\n{") != count - 1:
        return None
    check_count(path, count)
    sample = data[: data.find(b"\n", _SAMPLE_BYTES) + 1 or None].decode()
    kinds: dict[str, set[type]] = {}
    try:
        for _, record in islice(_records(path, sample), 1000):
            for key, value in record.items():
                kinds.setdefault(key, set()).update([] if value is None else [type(value)])
        if len(kinds) > _MOST_KEYS:
            return None
        schema = pa.schema({key: _TYPES[frozenset(kind)] for key, kind in kinds.items()})
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
        found = {
            key: _as_written(data, key, table[key].combine_chunks()) if may_be_read(key) else None
            for key in kinds
        }
    except (InputError, KeyError, ValueError, pa.ArrowException):
        return None
    return (found, range(1, count + 1)) if len(table) == count else None


def _as_written(data: bytes, key: str, cells: Cells) -> Cells:
    if not pa.types.is_floating(cells.type):
        return cells
    written = re.findall(rb'"%b"\s*:\s*([-0-9][-+.0-9eE]*)' % re.escape(key.encode()), data)
    if len(written) != len(cells) - cells.null_count:
        raise ValueError(key)
    blank = pa.nulls(len(cells), pa.string())
    return pc.replace_with_mask(blank, cells.is_valid(), pa.array(written, pa.string()))


def _read_irregular(path: str, data: bytes) -> tuple[dict[str, Any], Sequence[int]]:
    lines = array("q")
    found: dict[str, list[Any] | None] = {}
    for count, (line, record) in enumerate(_records(path, data.decode())):
        check_count(path, count + 1)
        lines.append(line)
        for key, value in record.items():
            if key not in found:
                found[key] = [] if may_be_read(key) else None
            if (values := found[key]) is not None:
                if len(values) < count:
                    values.extend([None] * (count - len(values)))
                values.append(value)
    return found, lines


def _records(path: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its first line. Arrays may follow each other, as files that were joined."""
    decoder = json.JSONDecoder(
        parse_float=_Number, parse_constant=_Number, object_pairs_hook=_without_repeats
    )
    line, counted, at, in_array = 1, 0, 0, False
    while (gap := _SKIP.match(text, at)) and (at := gap.end()) < len(text):
        if text[at] in (",]" if in_array else ",["):
            in_array ^= text[at] != ","
            at += 1
            continue
        line, counted = line + text.count("\n", counted, at), at
        try:
            record, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            # A line that is cut short is noticed only at the start of the next record.
            cut = error.pos == len(text) or (error.colno == 1 and error.lineno > line)
            cause = "the record is cut short" if cut else f"not valid JSON ({error.msg})"
            raise InputError(f"{path}, line {line if cut else error.lineno}: {cause}.") from None
        except KeyError as error:
            raise InputError(f"{path}, line {line}: has {quote(error.args[0])} twice.") from None
        except (RecursionError, ValueError):
            raise InputError(f"{path}, line {line}: too deep, or a number is too long.") from None
        if not isinstance(record, dict):
            raise InputError(f"{path}, line {line}: expected a JSON object for each request.")
        yield line, record
    if in_array:
        raise InputError(f"{path}, line {line}: the array has no `]`. Is the file cut short?")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    if len(record) < len(pairs):
        for key, value in pairs:
            if value != record[key] and may_be_read(key):
                raise KeyError(key)
    return record


def _as_cells(
    values: list[Any], name: str, meaning: Meaning, locate: Callable[[int], str]
) -> Cells:
    """All as text, as in CSV, so that a column may mix kinds."""
    texts = []
    for record, value in enumerate(values):
        is_text = value is None or isinstance(value, str)
        if isinstance(value, list | dict) and meaning is Meaning.PROMPT:
            raise InputError(
                f"{locate(record)}: {quote(name)} is not text. Token ids go in `prompt_tokens`."
            )
        try:
            texts.append(None if value is None else (value if is_text else str(value)).encode())
        except (UnicodeError, RecursionError):
            raise InputError(f"{locate(record)}: {quote(name)} is not valid text.") from None
    return pa.array(texts, pa.string())
