"""Telling a table's records from its blank rows, comments, repeated headers and totals."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow.compute as pc

from maiaray.errors import InputError
from maiaray.inputs.numbers import read_numbers
from maiaray.inputs.table import Flags, Table, flags, matches, plain

# A spreadsheet's error, such as `#REF!`, is a value that went wrong and must not hide its row.
COMMENT = r"(?s:```.*|#(?:[^A-Z].*|[A-Z]|[A-Z][^A-Z/].*|.*[^!?A])?)"
_MEAN = "(?i:mean|average|avg):?"
TOTAL = f"(?i:(?:grand |sub-?)?totals?|sum):?|{_MEAN}"


def only_records(table: Table, needed: Sequence[str]) -> Table:
    key, first = table[needed[-1]], table.columns()[0]
    has_number = flags(pc.match_substring_regex(key.cells, "[0-9]"))
    label = pc.utf8_trim_whitespace(first.cells)
    is_comment = matches(label, COMMENT)
    # A prompt may begin with `#`, and so may the ids, if all do.
    if first.meaning == "prompt" or (first.meaning in ("", "id") and is_comment[has_number].all()):
        is_comment &= ~has_number
    is_other, names = is_comment, [plain(name) for name, _ in table.cells]
    for row in np.flatnonzero(~has_number & ~is_comment).tolist():
        cells = [plain(cells[row].as_py()) for _, cells in table.cells]
        is_other[row] = not any(cells) or cells == names
        if not is_other[row] and table.form.meanings(cells).issuperset(needed):
            raise InputError(f"{table.path}, {table.line(row)}: a second header, unlike the first.")
        if not is_other[row] and not matches(label[row : row + 1], TOTAL + "|")[0]:
            break  # This row is refused later, for its number.
    table = _without(table, is_other)
    for place in range(min(2, len(table.cells))):
        table = _without(table, _totals(table, place, needed))
    return table


def _totals(table: Table, place: int, needed: Sequence[str]) -> Flags:
    """A record may be named `sum`. Where one could be, the numbers must agree with the label."""
    column = table.columns()[place]
    label = pc.utf8_trim_whitespace(column.cells)
    is_total = matches(label, TOTAL)
    if not is_total.any() or column.meaning not in ("", *table.form.labels):
        return is_total
    agrees, has_gap, is_mean = is_total.copy(), np.zeros_like(is_total), matches(label, _MEAN)
    above, rows = np.cumsum(~is_total), np.arange(len(label))
    last = np.append(0, np.maximum.accumulate(is_total * rows)[:-1])
    for each in (table[meaning] for meaning in needed):
        has_gap |= flags(each.text().is_null())
        with suppress(InputError):
            values = read_numbers(replace(each, match=None), {"": Decimal(1000)}) / 1000
            sums = np.cumsum(values * ~is_total)
            whole = np.where(is_mean, sums / np.maximum(above, 1), sums)
            agrees &= (abs(values - whole) <= 0.5) | (values == sums - sums[last] * (last > 0))
    is_summary = is_total & (has_gap | (agrees & (above > 0)))
    column.refuse(
        matches(label, "(?i).*total.*") & is_total & ~is_summary,
        "is not the total of the rows above. Remove the row, or rename it.",
    )
    return is_summary


def _without(table: Table, rows: Flags) -> Table:
    if not rows.any():
        return table
    kept = [(name, cells.filter(~rows)) for name, cells in table.cells]
    return replace(table, cells=kept, lines=table.lines[~rows])
