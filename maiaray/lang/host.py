"""A kernel's inputs and outputs, on the host's side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from maiaray.numerics.formats import Array, Format
from maiaray.runtime.orders import HostWrite


@dataclass(frozen=True)
class Inputs:
    stored: dict[str, list[Array]]
    """By buffer: one array for all chips, or one for each."""

    def __call__(self, chip: int) -> Iterator[HostWrite]:
        for name, arrays in self.stored.items():
            yield HostWrite(name, 0, arrays[chip % len(arrays)])


@dataclass(frozen=True)
class Output:
    name: str
    shape: tuple[int, ...]
    dtype: Format

    def collect(self, contents: Mapping[tuple[int, str], bytes], chips: int) -> Array:
        """Integers as they are, other formats as FP32; with a first axis of chips, if several."""
        joined = b"".join(contents[chip, self.name] for chip in range(chips))
        stored = np.frombuffer(joined, self.dtype.storage).reshape(chips, *self.shape)
        values = np.array(stored if stored.dtype.kind in "iu" else self.dtype.decode(stored))
        return values if chips > 1 else values[0]
