"""The records of a CSV file that has other lines among them."""

import csv
import io
import re
from collections.abc import Iterator
from dataclasses import dataclass

from maiaray.errors import InputError
from maiaray.inputs.textrows import is_comment, plain
from maiaray.serving.logs.names import Meaning, meaning_of

_DIGIT = re.compile("[0-9]")
_GROUPED = re.compile(",[1-9][0-9]{0,2},[0-9]{3}[,.]")


@dataclass(frozen=True)
class Header:
    names: list[str]
    delimiter: str
    line: int
    end_byte: int


def read_rows(
    path: str, data: bytes, header: Header, output_place: int
) -> Iterator[tuple[int, list[str]]]:
    """Each record with its first line."""
    file = io.BytesIO(data)
    file.seek(header.end_byte)
    text = io.TextIOWrapper(file, "utf-8", newline="\n")
    reader = csv.reader(
        _unpadded(text, header),
        delimiter=header.delimiter,
        skipinitialspace=True,
        strict=True,
    )
    keys = [plain(name) for name in header.names]
    named = max(place for place, name in enumerate(header.names) if name) + 1
    ended = header.line
    # Where the last column may be blank, an unquoted `1,234` looks like a trailing delimiter.
    may_shift = header.delimiter == "," and meaning_of(header.names[named - 1]) not in (
        Meaning.INPUT,
        Meaning.OUTPUT,
    )
    widths: set[int] = set()
    suspects: dict[int, int] = {}
    try:
        for row in reader:
            line, ended = ended + 1, header.line + reader.line_num
            fits = named <= len(row) <= len(keys) or (
                len(row) > named and not "".join(row[named:]).strip()
            )
            if may_shift and fits and _DIGIT.search(row[output_place]):
                widths.add(len(row))
                if len(row) > len(keys) and _GROUPED.search(f",{','.join(row)},"):
                    suspects.setdefault(len(row), line)
            if fits and row[output_place].isdigit():
                yield line, row
            elif not "".join(row).strip() or (
                is_comment(row[0]) and not (fits and _DIGIT.search(row[output_place]))
            ):
                continue
            elif not fits:
                raise InputError(f"{path}, line {line}: {_misfit(len(row), named, header)}")
            elif meaning_of(row[output_place]) is None:
                yield line, row
            elif [plain(cell) for cell in row[:named]] != keys[:named]:
                raise InputError(
                    f"{path}, line {line}: a second header, which differs from line {header.line}."
                )
    except csv.Error as error:
        raise InputError(
            f"{path}, line {ended + 1}: a quoted cell does not end properly ({error})."
        ) from None
    for width, line in suspects.items():
        if width > min(widths):
            raise InputError(f"{path}, line {line}: {_misfit(width, named, header)}")


def _unpadded(lines: Iterator[str], header: Header) -> Iterator[str]:
    """Spaces after a closing quote are harmless, but would fail the strict reading."""
    mark = re.escape(header.delimiter)
    # Inside a prompt, `""` is a quote and its spaces count.
    least = int(Meaning.PROMPT in map(meaning_of, header.names))
    padded = re.compile(f'((?:^|{mark}) *+"[^"]{{{least},}}+") ++(?={mark}|$)')
    return (padded.sub(r"\1", line) if '" ' in line else line for line in lines)


def _misfit(cells: int, named: int, header: Header) -> str:
    counts = f"has {cells} {'cell' if cells == 1 else 'cells'}, but the header has {named}."
    if cells < named:
        return f"{counts} Is the line cut short?"
    return f"{counts} A cell that contains {header.delimiter!r} needs quotes."
