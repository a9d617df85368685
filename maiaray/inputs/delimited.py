"""Finding the table in CSV and its relatives."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv

from maiaray.errors import InputError
from maiaray.inputs.rows import COMMENT, TOTAL, only_records
from maiaray.inputs.table import Cells, Form, Integers, Table

_MOST_TITLE_LINES, _LONGEST_HEADER = 200, 2**14
_STATED = re.compile(r'"?sep=([\t!#-~])', re.IGNORECASE)
_GROUPED = re.compile(",[1-9][0-9]{0,2},[0-9]{3}[,.]")
_EVERY_LINE = {"newlines_in_values": True, "ignore_empty_lines": False}
_Found = tuple[list[Cells], Integers]


class _Header(NamedTuple):
    names: list[str]
    delimiter: str
    line: int
    end_byte: int


def read_delimited(path: str, data: bytes, form: Form) -> Table:
    """`data` is UTF-8 with `\\n` line ends."""
    header = _find_header(data, form)
    form.check_rows(path, len(header.names))
    where = f"{path}, line {header.line}"
    form.require(header.names, where)
    cells, lines = _read_regular(data, header) or _read_irregular(path, data, header, form)
    form.check_rows(path, len(lines))
    named = list(zip(header.names, cells, strict=False))
    return only_records(Table(path, form, named, lines, where, header.delimiter))


def _find_header(data: bytes, form: Form) -> _Header:
    """The first line that names the needed columns, or else the one most like a header."""
    file, delimiters = io.BytesIO(data), ",;\t| "
    best, best_score = _Header([], ",", 1, 0), (False, 0, 0)
    for number, raw in enumerate(islice(file, _MOST_TITLE_LINES), 1):
        line = raw.decode()[:_LONGEST_HEADER].strip(" \n")
        if stated := _STATED.match(line):
            delimiters = stated[1] + delimiters
        for delimiter in delimiters if line.strip() else "":
            row = next(csv.reader([line.lstrip("# ")], delimiter=delimiter, skipinitialspace=True))
            header = _Header([name.strip() for name in row], delimiter, number, file.tell())
            if delimiter == " " and not all(form.match(name)[0] for name in row):
                continue
            meanings = form.meanings(header.names)
            is_whole = meanings.issuperset(form.nearest(meanings))
            # NumPy writes its header as a comment, but a comment may also describe the header.
            if is_whole and not line.startswith("#"):
                return header
            if (score := (is_whole, len(meanings), len(row))) > best_score:
                best, best_score = header, score
        if best_score[0] and not line.startswith("#") and line[:1].isdigit():
            break
    return best


def _read_regular(data: bytes, header: _Header) -> _Found | None:
    """Reads a file in which each line is one whole row, and declines any other."""
    # Arrow lets a quote stay open, and does not see one that follows a space.
    if data.count(b'"', header.end_byte) % 2 or f'{header.delimiter} "'.encode() in data:
        return None
    places = [str(place) for place in range(len(header.names))]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[header.end_byte :]),
            pyarrow.csv.ReadOptions(column_names=places, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, **_EVERY_LINE),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
    except pa.ArrowException:
        return None
    if len(table) != data.count(b"\n", header.end_byte) + (not data.endswith(b"\n")):
        return None
    lines = np.arange(len(table)) + header.line + 1
    return [column.combine_chunks() for column in table.columns], lines


def _read_irregular(path: str, data: bytes, header: _Header, form: Form) -> _Found:
    rows, batches, count = _rows(path, data, header), [], 0
    # Prompts outgrow the csv module's limit, which is the whole process's.
    limit = csv.field_size_limit(len(data))
    try:
        while batch := list(islice(rows, 2**16 // len(header.names))):
            batches.append([pa.array(cells) for cells in zip(*batch, strict=False)])
            form.check_rows(path, count := count + len(batch))
    finally:
        csv.field_size_limit(limit)
    form.check_rows(path, count)
    lines, *cells = (pa.concat_arrays(parts) for parts in zip(*batches, strict=False))
    return cells, lines.to_numpy()


def _rows(path: str, data: bytes, header: _Header) -> Iterator[tuple[int | str, ...]]:
    """Each row's first line, and then its cells."""
    file = io.BytesIO(data)
    file.seek(header.end_byte)
    # Spaces after a closing quote are harmless, but would fail the strict reading.
    mark = re.escape(header.delimiter)
    padded = re.compile(f'((?:^|{mark}) *+"(?:[^"]++|(?="(?: +{mark}| *$)))") ++(?={mark}|$)')
    lines = (padded.sub(r"\1", line) if '" ' in line else line for line in map(bytes.decode, file))
    reader = csv.reader(lines, delimiter=header.delimiter, skipinitialspace=True, strict=True)
    named = max(place for place, name in enumerate(header.names) if name) + 1
    ended, narrowest = header.line, len(data)
    suspects: dict[int, int] = {}

    def misfit(line: int, cells: int) -> InputError:
        advice = "Is it cut short?" if cells < named else "A cell with a delimiter needs quotes."
        return InputError(f"{path}, line {line}: has {cells} cells, not {named}. {advice}")

    try:
        for row in reader:
            line, ended = ended + 1, header.line + reader.line_num
            if not named <= len(row) <= len(header.names):
                first = "".join(row[:1]).strip()
                if not "".join(row).strip() or re.fullmatch(f"{COMMENT}|{TOTAL}", first):
                    continue
                if len(row) < named or "".join(row[named:]).strip():
                    raise misfit(line, len(row))
                # Before a blank last cell, an unquoted `1,234` looks like a trailing delimiter.
                if header.delimiter == "," and _GROUPED.search(f",{','.join(row)},"):
                    suspects.setdefault(len(row), line)
            if len(row) < narrowest and not row[-1].strip() and "".join(row).strip():
                narrowest = len(row)
            yield line, *row[:named]
    except csv.Error as error:
        cause = f"a quoted cell does not end properly ({error})"
        raise InputError(f"{path}, line {ended + 1}: {cause}.") from None
    for width, line in suspects.items():
        if width > narrowest:
            raise misfit(line, width)
