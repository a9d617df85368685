"""A kernel's inputs and outputs, on the host's side."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from maiaray.emulator.isa.expr import ceil_div
from maiaray.emulator.isa.program import SourceLine
from maiaray.emulator.runtime.messages import HostWrite
from maiaray.errors import Finding
from maiaray.numerics.formats import Array, Format

_DEFAULT_SHARE = 0.01
"""A few roundings to BF16 stay within this share of the largest value."""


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
        items = (*self.shape[:-1], ceil_div(self.shape[-1], self.dtype.group))
        stored = np.frombuffer(joined, self.dtype.storage).reshape(chips, *items)
        values = np.array(self.dtype.exact(stored, self.shape[-1]))
        return values if chips > 1 else values[0]


@dataclass(frozen=True)
class Expectation:
    output: Output
    reference: Array
    rtol: float | None
    atol: float | None
    source: SourceLine

    def check(self, values: Array) -> Finding | None:
        got, wanted = np.broadcast_arrays(
            values.astype(np.float64), self.reference.astype(np.float64)
        )
        atol = self.atol or 0.0
        if self.rtol is None and self.atol is None and not self.output.dtype.is_integer:
            atol = _DEFAULT_SHARE * np.abs(wanted[np.isfinite(wanted)]).max(initial=0)
        wrong = ~np.isclose(got, wanted, self.rtol or 0.0, atol, equal_nan=True)
        if not wrong.any():
            return None
        with np.errstate(invalid="ignore"):
            errors = np.where(wrong, np.nan_to_num(np.abs(got - wanted), nan=np.inf), -1)
        worst = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        digits = 6 if f"{got[worst]:.6g}" != f"{wanted[worst]:.6g}" else 17
        return self.source.error(
            f"{wrong.sum():,} of the {wrong.size:,} values of {self.output.name} differ from the "
            f"reference. The worst, at {worst}, is {got[worst]:.{digits}g}, not "
            f"{wanted[worst]:.{digits}g}.",
            "wrong-result",
        ).finding
