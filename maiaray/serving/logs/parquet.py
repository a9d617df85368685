"""Finding the table in a Parquet file."""

import pyarrow as pa
import pyarrow.parquet

from maiaray.errors import InputError
from maiaray.serving.logs.names import find_layout
from maiaray.serving.logs.source import check_count, check_size
from maiaray.serving.logs.table import Cells, Column, Table, no_requests

# Small, because a few bytes can stand for many copies of a long prompt.
_BATCH_ROWS = 2**10


def read_parquet(path: str, data: bytes) -> Table:
    def locate(record: int) -> str:
        return f"{path}, row {record + 1}"

    try:
        file = pyarrow.parquet.ParquetFile(pa.BufferReader(data))
        names = file.schema_arrow.names
        layout = find_layout(names, path)
        check_count(path, file.metadata.num_rows)
        wanted = [names[place] for place in layout.places.values()]
        batches, size_bytes = [], 0
        for batch in file.iter_batches(_BATCH_ROWS, columns=wanted, use_threads=False):
            batch.validate(full=True)
            batches.append(pa.record_batch({name: _simple(batch[name]) for name in wanted}))
            size_bytes += batches[-1].nbytes
            check_size(path, size_bytes)
        if not batches:
            raise no_requests(path)
        table = pa.Table.from_batches(batches)
        columns = {
            meaning: Column(name, table[name].combine_chunks(), locate)
            for meaning, name in zip(layout.places, wanted, strict=True)
        }
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        cause = "".join(char for char in str(error)[:200] if char.isprintable())
        raise InputError(f"{path}: the Parquet data is cut short or damaged ({cause}).") from None
    return Table(columns, layout, path)


def _simple(cells: Cells) -> Cells:
    """Numbers, times and lists stay; all other kinds become text."""
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    if isinstance(cells, pa.ExtensionArray):
        cells = cells.storage
    kind = cells.type
    if pa.types.is_fixed_size_binary(kind):
        return pa.array([cell and cell.hex() for cell in cells.to_pylist()], pa.string())
    stays = (pa.types.is_integer, pa.types.is_timestamp, pa.types.is_duration, pa.types.is_nested)
    return cells if any(test(kind) for test in stays) else cells.cast(pa.string())
