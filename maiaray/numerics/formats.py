"""Storage formats: how elements become bytes and back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from maiaray.errors import InputError
from maiaray.numerics.widen import widen_bf16

Array = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """A format stores `group` neighbours of the last axis in one item of `storage`."""

    name: str
    storage: np.dtype[Any]
    group: int = 1

    @property
    def group_bytes(self) -> int:
        return self.storage.itemsize

    def decode(self, stored: Array) -> Array:
        """The values of stored items, as FP32."""
        if self is bf16:
            return widen_bf16(stored)
        return stored.astype(np.float32, copy=False)

    def encode(self, values: Array) -> Array:
        """Values as stored items, rounded to nearest, ties to even."""
        return values.astype(self.storage, copy=False)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[object, Sequence[str]]:
        return format_named, (self.name,)


bf16 = Format("bf16", np.dtype(ml_dtypes.bfloat16))
fp16 = Format("fp16", np.dtype(np.float16))
fp32 = Format("fp32", np.dtype(np.float32))
int32 = Format("int32", np.dtype(np.int32))

FORMATS = {each.name: each for each in (bf16, fp16, fp32, int32)}


def format_named(name: str) -> Format:
    if name not in FORMATS:
        raise InputError(f"Unknown format {name!r}. The formats are {', '.join(FORMATS)}.")
    return FORMATS[name]
