"""Finding the table in CSV and its relatives."""

import csv
import io
from array import array
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice

import pyarrow as pa
import pyarrow.csv

from maiaray.inputs.textrows import possible_headers
from maiaray.serving.logs.names import Meaning, find_layout, has_lengths, meaning_of
from maiaray.serving.logs.rows import Header, read_rows
from maiaray.serving.logs.source import LONGEST_LINE_BYTES, check_count
from maiaray.serving.logs.table import Cells, Column, Table, matches, no_requests

_BATCH_ROWS = 2**16


def read_delimited(path: str, data: bytes) -> Table:
    header = _find_header(path, data)
    where = f"{path}, line {header.line}"
    layout = find_layout(header.names, where)
    places = layout.places
    cells, lines = _read_regular(path, data, header, places) or _read_irregular(
        path, data, header, places
    )

    def locate(record: int) -> str:
        return f"{path}, line {lines[record]}"

    columns = {
        meaning: Column(header.names[place], column, locate)
        for (meaning, place), column in zip(places.items(), cells, strict=True)
    }
    return Table(columns, layout, where, header.delimiter)


def _find_header(path: str, data: bytes) -> Header:
    """The first line that names a format's columns, or else the one most like a header."""
    file = io.BytesIO(data)
    best, best_score = None, (0, 0)
    for number, delimiter, names in possible_headers(line.decode() for line in file):
        header = Header(names, delimiter, number, file.tell())
        meanings = {meaning_of(name) for name in names} - {None}
        # NumPy writes its header as a comment, but a comment may also describe the header.
        if has_lengths(meanings) and not names[0].startswith("#"):
            return header
        score = (len(meanings), len(names))
        if score > best_score:
            best, best_score = header, score
    if best is None:
        raise no_requests(path)
    return best


def _read_regular(
    path: str, data: bytes, header: Header, places: dict[Meaning, int]
) -> tuple[list[Cells], Sequence[int]] | None:
    """Reads a file in which each line is one whole record, and declines any other."""
    start, end = header.end_byte, len(data)
    while end > start and data[end - 1] == ord("\n"):
        end -= 1
    # Arrow lets a quote stay open, and does not see one that follows a space.
    if data.count(b'"', start) % 2 or f'{header.delimiter} "'.encode() in data:
        return None
    wanted = [str(place) for place in places.values()]
    try:
        table = pyarrow.csv.read_csv(
            pa.BufferReader(pa.py_buffer(data)[start:end]),
            pyarrow.csv.ReadOptions(
                column_names=[str(place) for place in range(len(header.names))], use_threads=False
            ),
            pyarrow.csv.ParseOptions(delimiter=header.delimiter, newlines_in_values=True),
            pyarrow.csv.ConvertOptions(
                include_columns=wanted, column_types=dict.fromkeys(wanted, pa.string())
            ),
        )
    except pa.ArrowException:
        return None
    if len(table) != data.count(b"\n", start, end) + 1:
        return None
    cells = [column.combine_chunks() for column in table.columns]
    if matches(cells[list(places).index(Meaning.OUTPUT)], r"\D*").any():
        return None
    check_count(path, len(table))
    return cells, range(header.line + 1, header.line + 1 + len(table))


def _read_irregular(
    path: str, data: bytes, header: Header, places: dict[Meaning, int]
) -> tuple[list[Cells], Sequence[int]]:
    lines = array("q")
    batches: list[list[Cells]] = [[] for _ in places]
    records = read_rows(path, data, header, places[Meaning.OUTPUT])
    with _long_cells():
        while True:
            columns: dict[int, list[str]] = {place: [] for place in places.values()}
            before = len(lines)
            for line, row in islice(records, _BATCH_ROWS):
                lines.append(line)
                for place, column in columns.items():
                    column.append(row[place])
            for batch, column in zip(batches, columns.values(), strict=True):
                batch.append(pa.array(column, pa.string()))
            check_count(path, len(lines))
            if len(lines) == before:
                return [pa.concat_arrays(batch) for batch in batches], lines


@contextmanager
def _long_cells() -> Iterator[None]:
    """Prompts outgrow the csv module's limit, which is the whole process's."""
    before = csv.field_size_limit(LONGEST_LINE_BYTES)
    try:
        yield
    finally:
        csv.field_size_limit(before)
