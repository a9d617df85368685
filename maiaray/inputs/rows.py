"""Telling a table's records from its blank rows, comments, repeated headers and totals."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.errors import InputError
from maiaray.inputs.numbers import read_numbers
from maiaray.inputs.table import SAMPLE_ROWS, Column, Flags, Integers, Table, flags, matches, plain

COMMENT = "(?s:(?:#|```).*)"
# A spreadsheet's error is a value that went wrong, and must not hide its row.
_ERROR = "#(?:N/A|[A-Z/0]+[!?])"
_MEAN = "(?i:mean|average|avg|mittelwert|moyenne):?"
_FOREIGN = "summe|gesamt(?:summe|ergebnis)?|somme|suma|totale|totaal|итого|合计|合計|总计|합계"
TOTAL = f"(?i:(?:grand |sub-?)?totals?|sum|{_FOREIGN}):?|{_MEAN}"
_SUMMARY = f"{TOTAL}|(?i:(?:max|min)(?:imum)?|median|count|std?(?:dev)?|p50|p9[059]):?"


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
    for column in (c for c in table.columns()[:2] if c.meaning in ("", *table.form.labels)):
        # A pivot table ends its group `a` with `a Total`.
        subtotals = pc.binary_join_element_wise(column.text.drop_null(), "Total", " ")
        is_other |= flags(pc.is_in(column.text, subtotals))
    table = _without(table, is_other)
    # A label is in one of the first two columns, or in the last row of another.
    last = [not c.meaning and matches(c.cells[-1:], _SUMMARY).any() for c in table.columns()]
    for place in sorted({0, min(1, len(last) - 1), last.index(max(last))}):
        table = _without(table, _totals(table.columns()[place], needed, is_leading=place < 2))
    table.form.check_rows(table.path, len(table.lines))
    return _without_last_sums(table, needed)


def _totals(column: Column, needed: Sequence[str], is_leading: bool) -> Flags:
    """A record may be named `sum`. Where one could be, the numbers must agree with the label."""
    is_total = matches(label := column.text, _SUMMARY)
    if not is_total.any() or column.meaning not in ("", *column.table.form.labels):
        return is_total
    # The footer is the last rows, as far as each has such a label and no row above has the same.
    is_new = pc.index_in(label, label).to_numpy() == np.arange(len(label))
    in_footer = np.logical_and.accumulate((is_total & is_new)[::-1])[::-1]
    is_usual, is_mean = matches(label, TOTAL), matches(label, _MEAN)
    is_total = in_footer | (is_usual & is_leading)
    above = np.cumsum(~is_total)
    agrees, has_gap = above > 0, np.zeros_like(is_total)
    for each in map(column.table.get, needed):
        has_gap |= flags(each.text.is_null())
        with suppress(InputError):
            sums = np.cumsum((values := _thousandths(each)) * ~is_total)
            is_whole = abs(values - np.where(is_mean, sums / above.clip(1), sums)) <= 500
            ranks = np.percentile(values[~is_total], (0, 50, 100)) if above[-1] else ()
            is_part = np.isin(sums - values, sums[is_total]) & (values > 0)
            agrees &= np.where(is_usual, is_whole | is_part, np.isin(values, ranks))
    is_summary = is_total & (has_gap | agrees)
    is_summary |= in_footer & is_summary[in_footer].any()
    is_wrong = is_total & ~is_summary & matches(label, "(?i).*total.*")
    column.refuse(is_wrong, "is not the total of the rows above. Remove the row, or rename it.")
    return is_summary


def _without_last_sums(table: Table, needed: Sequence[str]) -> Table:
    """Such a row may have any label, or none. Of only two rows, a record may well be the sum."""
    is_last, is_sum = table.lines == table.lines[-1], False
    columns = [c for c in map(table.get, (*reversed(needed), *table.form.units)) if c]
    # Times are seldom summed. But a record with a label, such as a parent, may need none.
    if not any(c and c.text[-1].is_valid for c in map(table.get, table.form.labels)):
        columns = [c for c in columns if c.meaning in needed or c.text[-1].is_valid]
    with suppress(InputError):
        # The last few rows are quick to read, and nearly always settle it.
        end = _thousandths(replace(columns[0], cells=columns[0].cells[-SAMPLE_ROWS:]))
        sums = (values[-1] == values[:-1].sum() for values in map(_thousandths, columns))
        is_sum = end[-1] >= end[:-1].sum() and all(sums)
    if is_sum and len(is_last) > 2 and (flags(table.columns()[0].text.is_null()) == is_last).all():
        return _without(table, is_last)
    cause = "is the sum of the rows above. Remove the row if it is a total, or else move it up."
    columns[0].refuse(is_last & is_sum & (len(is_last) > 3), cause)
    return table


def _thousandths(column: Column) -> Integers:
    return read_numbers(replace(column, unit=""), {"": 1000})


def _without(table: Table, rows: Flags) -> Table:
    kept = [(name, cells.filter(~rows) if rows.any() else cells) for name, cells in table.cells]
    return replace(table, cells=kept, lines=table.lines[~rows])
