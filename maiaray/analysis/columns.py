"""Arrow columns as NumPy arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Integers = NDArray[np.int64]


def integers(column: Any) -> Integers:
    """With -1 for null."""
    return np.asarray(column.fill_null(-1) if column.null_count else column, np.int64)


def coded(column: pa.ChunkedArray) -> tuple[Integers, list[Any]]:
    """Each row's place among the column's distinct values, and those."""
    encoded = column.combine_chunks().dictionary_encode()
    return integers(encoded.indices), encoded.dictionary.to_pylist()
