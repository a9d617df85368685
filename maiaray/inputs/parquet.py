"""Finding the table in a Parquet file."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from maiaray.errors import InputError
from maiaray.inputs.table import SAMPLE_ROWS, Cells, Form, Table
from maiaray.inputs.text import check_size


def read_parquet(path: str, data: bytes, form: Form, limit_bytes: int) -> Table:
    found: dict[str, list[Cells]] = {}
    try:
        file, size_bytes = pyarrow.parquet.ParquetFile(pa.BufferReader(data)), 0
        form.check_rows(path, file.metadata.num_rows)
        # Small batches, because a few bytes can stand for many copies of a long prompt.
        for number, batch in enumerate(file.iter_batches(SAMPLE_ROWS, use_threads=False)):
            batch.validate(full=True)
            flat = pa.table(batch).flatten().flatten()
            for name, cells in zip(flat.column_names, flat.columns, strict=True):
                if form.match(name)[0] or not (number or "binary" in str(cells.type)):
                    found.setdefault(name, []).append(_simple(cells.combine_chunks()))
                    check_size(path, size_bytes := size_bytes + found[name][-1].nbytes, limit_bytes)
        form.require(list(found), path)
        named = [(name, pa.concat_arrays(parts)) for name, parts in found.items()]
    except (pa.ArrowException, OSError, ValueError, KeyError) as error:
        cause = "".join(char for char in str(error)[:200] if char.isprintable())
        raise InputError(f"{path}: the Parquet data is cut short or damaged ({cause}).") from None
    return Table(path, form, named, np.arange(max(len(cells) for _, cells in named)) + 1, path)


def _simple(cells: Cells) -> Cells:
    """Numbers, times and lists stay; all other kinds become text."""
    cells = cells.dictionary_decode() if pa.types.is_dictionary(cells.type) else cells
    cells = cells.storage if isinstance(cells, pa.ExtensionArray) else cells
    if pa.types.is_fixed_size_binary(kind := cells.type):
        return pa.array([cell and cell.hex() for cell in cells.to_pylist()], pa.string())
    stays = (pa.types.is_integer, pa.types.is_timestamp, pa.types.is_duration, pa.types.is_nested)
    return cells if any(test(kind) for test in stays) else cells.cast(pa.string())
