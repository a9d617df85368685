"""What all tables in text have in common, whatever their columns mean."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from maiaray.errors import InputError

MOST_TITLE_LINES = 200

_LONGEST_HEADER = 2**14
_STATED = re.compile(r'"?sep=([\t!#-~])', re.IGNORECASE)
# A spreadsheet's error is a value that went wrong, and must not hide its row.
_COMMENT = re.compile(r"```|#(?!N/A|REF!|DIV/0!|VALUE!|NAME\?|NUM!|NULL!)")
_TOTAL = re.compile(r"((grand |sub)?totals?|sum|mean|average):?", re.IGNORECASE)


def possible_headers(lines: Iterable[str], also: str = "") -> Iterator[tuple[int, str, list[str]]]:
    """Each of the first lines by its number, split at each usual delimiter and those of `also`."""
    delimiters = ",;\t|" + also
    for number, line in enumerate(islice(lines, MOST_TITLE_LINES), 1):
        if stated := _STATED.match(line):
            delimiters = stated[1] + delimiters
        elif line.strip():
            for delimiter in delimiters:
                yield number, delimiter, cells_of(line[:_LONGEST_HEADER], delimiter)


def cells_of(line: str, delimiter: str) -> list[str]:
    row = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in row]


def plain(name: str) -> str:
    """A column's name without case, spaces and punctuation."""
    return re.sub(r"[\W_]", "", re.sub("[\u00b5\u03bc]", "u", name.lower()))


def is_comment(first_cell: str) -> bool:
    return _COMMENT.match(first_cell) is not None


def is_total(first_cell: str) -> bool:
    """Whether it labels a row with which a spreadsheet sums up."""
    return _TOTAL.fullmatch(first_cell) is not None


def check_lines(path: str, text: str, most: int, longest: int) -> None:
    """Before any line is split, which takes far more memory than its text."""
    if text.count("\n") > most:
        raise InputError(f"{path}: has more than {most:,} lines. Use a part of it.")
    if found := re.search(rf"(?m)^.{{{longest + 1}}}", text):
        line = text.count("\n", 0, found.start()) + 1
        raise InputError(f"{path}, line {line}: is longer than {longest:,} letters.")
