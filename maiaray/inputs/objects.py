"""Finding the table in JSON lines, a JSON array, or one object with a list for each column."""

import json
import re
from array import array
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.json

from maiaray.errors import InputError, quote
from maiaray.inputs.json_fields import flattened
from maiaray.inputs.table import SAMPLE_ROWS, Cells, Form, Integers, Table

_GAP = r"(?:\s++|(?:#|//|```).*+)*+"
JSON_START = re.compile(_GAP + r'(?:\{\s*+["\'}]|\[\s*+[{\]])')
_SKIP = re.compile(_GAP)
# Such as seconds since 1970 to the nanosecond, which a float cannot hold.
_PAST_FLOAT = re.compile(rb"\.(?<=[0-9]{7}\.)[0-9]{8}|\.(?<=[0-9]{12}\.)[0-9]{5}")
_SAMPLE_BYTES, _MOST_DEPTH = 2**16, 4


def read_objects(path: str, data: bytes, form: Form) -> Table:
    """A nested field is a column too, named like `usage.prompt_tokens`."""
    found, lines = _read_regular(data, form) or _read_irregular(path, data, form)
    form.check_rows(path, len(lines))
    form.require(list(found), where := f"{path}, line {lines[0]}")
    return Table(path, form, list(found.items()), lines, where)


def _read_regular(data: bytes, form: Form) -> tuple[dict[str, Cells], Integers] | None:
    """Reads one object a line, all like the first few, and declines anything else."""
    count = data.count(b"\n") + (not data.endswith(b"\n"))
    if not data.startswith(b"{") or data.count(b"\n{") != count - 1 or _PAST_FLOAT.search(data):
        return None
    try:
        lines = data[: data.find(b"\n", _SAMPLE_BYTES) + 1 or None].splitlines()
        sample = [json.loads(line) for line in lines]
        if _transposed(sample[0], form) or len(str(kind := pa.array(sample).type)) > 2**13:
            return None
        table = pyarrow.json.read_json(
            pa.BufferReader(data),
            pyarrow.json.ReadOptions(use_threads=False),
            pyarrow.json.ParseOptions(pa.schema(kind), unexpected_field_behavior="error"),
        )
        table.validate(full=True)
        for _ in range(_MOST_DEPTH):
            table = table.flatten()
        found = {key: table[key][:SAMPLE_ROWS].combine_chunks() for key in table.column_names}
        found |= {key: table[key].combine_chunks() for key in found if form.match(key)[0]}
    except (ValueError, OverflowError, RecursionError, pa.ArrowException):
        return None
    return (found, np.arange(count) + 1) if len(table) == count else None


def _read_irregular(path: str, data: bytes, form: Form) -> tuple[dict[str, Cells], Integers]:
    """All as text, as in CSV, so that a column may mix kinds."""
    lines = array("q")
    found: dict[str, list[bytes | None]] = {}
    for line, record in _records(path, data.decode()):
        for row in (not lines and _transposed(record, form)) or [record]:
            form.check_rows(path, (count := len(lines)) + 1)
            for key, value in flattened(row, _MOST_DEPTH):
                if isinstance(value, list) and form.match(key)[0] == "prompt":
                    raise InputError(f"{path}, line {line}: {quote(key)} is not text.")
                if count < SAMPLE_ROWS or form.match(key)[0]:
                    cells = found.setdefault(key, [])
                    cells[count:] = [None] * (count - len(cells))
                    cells.append(None if value is None else str(value).encode(errors="replace"))
            lines.append(line)
    for key in (key for key in found if form.match(key)[0]):
        found[key] += [None] * (len(lines) - len(found[key]))
    return {key: pa.array(cells, pa.string()) for key, cells in found.items()}, np.array(lines)


def _transposed(record: dict[str, Any], form: Form) -> list[dict[str, Any]]:
    """The rows of an object that has whole columns. Of any other, none."""
    lists = {key: value for key, value in record.items() if isinstance(value, list)}
    sizes = [len(lists[key]) for key in lists if form.match(key)[0] == form.needed[0][-1]]
    lists = {key: value for key, value in lists.items() if [len(value)] == sizes}
    return [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]


def _records(path: str, text: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Each object with its first line. Arrays may follow each other, as files that were joined."""
    # Fractions stay as written: a float cannot hold an epoch's nanoseconds.
    decoder = json.JSONDecoder(parse_float=str, parse_constant=str, object_pairs_hook=_unique)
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
            raise InputError(f"{path}, line {line}: expected a JSON object for each row.")
        yield line, record
    if in_array:
        raise InputError(f"{path}, line {line}: the array has no `]`. Is the file cut short?")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = dict(pairs)
    for key, value in pairs if len(record) < len(pairs) else ():
        if value != record[key]:
            raise KeyError(key)
    return record
