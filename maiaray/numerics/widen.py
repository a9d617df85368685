"""BF16 to FP32, which every weight passes through. Compiled: it is several times NumPy's speed."""

from typing import Any

import cython
import numpy as np
from cython.cimports.maiaray.numerics.widen import widen_bf16_row
from numpy.typing import NDArray


def widen_bf16(stored: NDArray[Any]) -> NDArray[np.float32]:
    wide = np.empty(stored.shape, np.float32)
    if wide.size:
        _shift(np.ascontiguousarray(stored).ravel().view(np.uint8), wide.ravel().view(np.uint32))
    return wide


def _shift(narrow: Any, wide: Any) -> None:
    if len(narrow) != 2 * len(wide):
        raise ValueError("lengths differ")
    widen_bf16_row(cython.address(narrow[0]), cython.address(wide[0]), len(wide))
