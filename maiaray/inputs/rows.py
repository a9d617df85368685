"""Telling a table's records from its blank rows, comments, repeated headers and totals."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.errors import InputError
from maiaray.inputs.numbers import read_numbers
from maiaray.inputs.table import SAMPLE_ROWS, Column, Flags, Table, flags, matches, plain

COMMENT = "(?s:(?:#|```).*)"
# A spreadsheet's error is a value that went wrong, and must not hide its row.
_ERROR = "#(?:N/A|[A-Z/0]+[!?])"
_MEAN = "(?i:mean|average|avg):?"
TOTAL = f"(?i:(?:grand |sub-?)?totals?|sum):?|{_MEAN}"


def only_records(table: Table) -> Table:
    needed = table.form.nearest([column.meaning for column in table.columns()])
    has_number = flags(pc.match_substring_regex(table.get(needed[-1]).cells, "[0-9]"))
    first = table.columns()[0]
    is_other = matches(first.text, COMMENT) & ~matches(first.text, _ERROR)
    # A prompt may begin with `#`, and so may the ids, if all do.
    if first.meaning == "prompt" or (first.meaning in ("", "id") and is_other[has_number].all()):
        is_other &= ~has_number
    rows = np.flatnonzero(~has_number & ~is_other)
    trimmed = ((name, pc.utf8_trim_whitespace(cells.take(rows))) for name, cells in table.cells)
    is_other[rows] = np.all([flags(pc.is_in(cells, pa.array(["", n]))) for n, cells in trimmed], 0)
    # A header may also come again in another spelling.
    for row in np.flatnonzero(~is_other & ~has_number)[:SAMPLE_ROWS].tolist():
        names = [plain(cells[row].as_py()) for _, cells in table.cells]
        is_other[row] = names == [plain(name) for name, _ in table.cells]
        if not is_other[row] and table.form.meanings(names).issuperset(needed):
            raise InputError(f"{table.path}, {table.line(row)}: a second header, unlike the first.")
    table = _without(table, is_other)
    for place in range(min(2, len(table.cells))):
        table = _without(table, _totals(table, table.columns()[place], needed))
    table.form.check_rows(table.path, len(table.lines))
    return table


def _totals(table: Table, column: Column, needed: Sequence[str]) -> Flags:
    """A record may be named `sum`. Where one could be, the numbers must agree with the label."""
    is_total = matches(label := column.text, TOTAL)
    if not is_total.any() or column.meaning not in ("", *table.form.labels):
        return is_total
    agrees, has_gap, is_mean = is_total.copy(), np.zeros_like(is_total), matches(label, _MEAN)
    above, rows = np.cumsum(~is_total), np.arange(len(label))
    last = np.append(0, np.maximum.accumulate(is_total * rows)[:-1])
    for each in map(table.get, needed):
        has_gap |= flags(each.text.is_null())
        with suppress(InputError):
            values = read_numbers(replace(each, unit=""), {"": 1000}) / 1000
            sums = np.cumsum(values * ~is_total)
            whole = np.where(is_mean, sums / np.maximum(above, 1), sums)
            agrees &= (abs(values - whole) <= 0.5) | (values == sums - sums[last] * (last > 0))
    is_summary = is_total & (has_gap | (agrees & (above > 0)))
    is_wrong = is_total & ~is_summary & matches(label, "(?i).*total.*")
    column.refuse(is_wrong, "is not the total of the rows above. Remove the row, or rename it.")
    return is_summary


def _without(table: Table, rows: Flags) -> Table:
    kept = [(name, cells.filter(~rows) if rows.any() else cells) for name, cells in table.cells]
    return replace(table, cells=kept, lines=table.lines[~rows])
