"""Rows of a table, chosen by their values as it is read."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from maiaray.analysis.trace_reader import TraceReader
from maiaray.errors import InputError

Filters = Mapping[str, object]
"""For each column a value, or several of which any will do."""


def selected_batches(
    trace: TraceReader, name: str, columns: Sequence[str] | None, where: Filters
) -> Iterator[pa.RecordBatch]:
    kept, tested = trace.schema(name, columns), trace.schema(name, list(where))
    allowed = {each.name: _allowed(each, where[each.name]) for each in tested}
    for batch in trace.batches(name, list(dict.fromkeys([*kept.names, *where]))):
        rows = batch
        for column, values in allowed.items():
            rows = rows.filter(pc.is_in(rows[column], values))
        if rows.num_rows:
            yield rows.select(kept.names)


def select(
    trace: TraceReader, name: str, columns: Sequence[str] | None, where: Filters
) -> pa.Table:
    batches = list(selected_batches(trace, name, columns, where))
    return pa.Table.from_batches(batches, trace.schema(name, columns))


def distinct(table: pa.Table, columns: Iterable[str]) -> pa.Table:
    return table.group_by(list(dict.fromkeys(columns)), use_threads=False).aggregate([])


def _allowed(column: pa.Field, value: object) -> pa.Array:
    values = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    try:
        given = pa.array([each.as_py() if isinstance(each, pa.Scalar) else each for each in values])
        return given.cast(column.type)
    except (pa.ArrowException, OverflowError, TypeError):
        raise InputError(f"`{column.name}` holds {column.type}, and {value!r} is none.") from None
