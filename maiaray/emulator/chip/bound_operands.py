"""An instruction's operands, between its start and its end."""

from typing import Any

import numpy as np

from maiaray.emulator.chip.windows import DataWindow
from maiaray.numerics.formats import Array, Format, bf16, fp32

_BF16, _FP32, _FLOAT32 = bf16, fp32, np.dtype(np.float32)
_FEW_ROWS = 2


class BoundOperands:
    """Operands are numbered inputs first, then outputs, then watched windows."""

    def begin(
        self, row: int, identity: int, reads: int, formats: list[Format], seed: tuple[int, ...]
    ) -> None:
        self.row = row
        self.identity = identity
        self.reads = reads
        self.formats = formats
        self.seed = seed
        self.windows: list[DataWindow] = []
        self.arguments: list[int] = []
        self.message: bytearray | None = None
        """A receive's bytes, which the NIC fills."""

    def stored(self, operand: int) -> Array:
        return self.windows[operand].array()

    def read(self, operand: int) -> Array:
        """As FP32. It may be the memory itself."""
        dtype = self.formats[operand]
        if dtype is _BF16 or dtype is _FP32:
            return self.read_exact(operand)
        return dtype.decode(self.stored(operand), self.windows[operand].length)

    def read_exact(self, operand: int) -> Array:
        """As `read`, but integers stay integers."""
        window, dtype = self.windows[operand], self.formats[operand]
        if dtype is _FP32:
            return window.array()
        if dtype is _BF16 and window.is_plain():
            return window.widened()
        return dtype.exact(window.array(), window.length)

    def product(self, transposed: bool) -> Array:
        """Of its first two operands, in FP32."""
        left, right = self.read(0), self.windows[1]
        # In a decode, widening the weights would take longer than multiplying by them.
        is_thin = transposed and len(left) <= _FEW_ROWS and self.formats[1] is _BF16
        if is_thin and right.is_plain() and right.shape[1] % 2 == 0:
            return right.projected(left)
        return left @ (self.read(1).T if transposed else self.read(1))

    def write(self, output: int, values: Array, **rounding: Any) -> None:
        """Axes of length 1 stretch over the output."""
        window, dtype = self.windows[self.reads + output], self.formats[self.reads + output]
        target = window.array()
        if (dtype is _BF16 or dtype is _FP32) and not rounding and values.dtype is _FLOAT32:
            target[...] = values
            return
        if dtype.group > 1 or rounding:
            values = np.broadcast_to(values, (*target.shape[: window.axes - 1], window.length))
        target[...] = dtype.encode(values, **rounding)

    def random(self) -> np.random.Generator:
        """A stream of this instruction's own, the same wherever the chip runs."""
        return np.random.default_rng((*self.seed, self.identity))

    def outgoing(self) -> bytes:
        """A send's bytes."""
        return self.stored(0).tobytes()

    def chosen_rows(self, table_rows: int) -> list[int]:
        """The distinct rows of its table that a gather or scatter touches."""
        rows = np.unique(self.stored(1)).astype(np.int64) - self.arguments[0]
        chosen: list[int] = rows[(rows >= 0) & (rows < table_rows)].tolist()
        return chosen
