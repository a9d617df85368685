"""Arrow columns as NumPy arrays."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

Integers = NDArray[np.int64]


def integers(column: Any) -> Integers:
    """The column as integers, with -1 for null."""
    return np.asarray(column.fill_null(-1) if column.null_count else column, np.int64)


def coded(column: pa.ChunkedArray) -> tuple[Integers, list[Any]]:
    """Dictionary encoding: each row's index, and the distinct values."""
    encoded = column.combine_chunks().dictionary_encode()
    return integers(encoded.indices), encoded.dictionary.to_pylist()
