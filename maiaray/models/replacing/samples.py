"""Random operands of a case's shapes, in a kernel of their own."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from maiaray.emulator.runtime.messages import HostWrite
from maiaray.kernels.calls import Call, DecodeAttention, PrefillAttention, RmsNorm
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Format, Int, Kernel, Tensor, ceil_div, high, int32, uint8
from maiaray.models.replacing.cases import KernelUse, TensorForm
from maiaray.numerics.formats import Array

ROWS = "rows"

_DISTINCT_ROWS = 509
"""Then they repeat, which spares drawing billions. A prime, so that no tiling hides a mix-up."""
_LONGEST_CONTEXT, _OTHER_TOKENS = 1 << 15, 1 << 15
_PREFIX_TOKENS = 1031
_FAINT = 2.0**-9


@dataclass(frozen=True)
class Repeating:
    """Fills buffers with a block over and over, so the host never holds a second copy of them."""

    blocks: dict[str, tuple[Array, int]]
    """By buffer, with the length of that one's first axis."""

    def __call__(self, rank: int) -> Iterator[HostWrite]:
        for name, (block, rows) in self.blocks.items():
            for first in range(0, rows, _DISTINCT_ROWS if block.ndim > 1 else rows):
                yield HostWrite(name, first * block[:1].nbytes, block[: rows - first])


class CheckInput:
    """The same case always gets the same values."""

    def __init__(self, case: KernelUse) -> None:
        self._case, self._random = case, np.random.default_rng(0)
        system, tile_bytes, cluster_bytes, few_rows = case.budget
        self.kernel = kernel = Kernel(system, name=case.replacement.name)
        # These stand for what else the model keeps in SRAM.
        for unit, free_bytes in ((kernel.tile, tile_bytes), (kernel.cluster, cluster_bytes)):
            unit.buffer(unit.free_bytes - free_bytes, uint8)
        self._space = Workspace(kernel, few_rows=few_rows)
        least, most = case.rows
        self._rows: Int = most if least == most else kernel.parameter(ROWS, least, most)
        self.arriving: list[tuple[Tensor, Tensor]] = []
        self.leaving: list[tuple[Tensor, Tensor]] = []
        """Sources and targets of the copies that stand for the kernels before and after."""
        self.loader = Repeating({})
        self.inputs: set[str] = set()
        operands = dict(case.operands)
        own = self._paging(operands) if case.kind is DecodeAttention else {}
        own = self._prefix(operands) if case.kind is PrefillAttention else own
        own |= {n: self._operand(n, each) for n, each in operands.items() if n not in own}
        self.call: Call = case.kind(self._space, **own)

    def _operand(self, name: str, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._operand(f"{name}[{n}]", each) for n, each in enumerate(value))
        if not isinstance(value, TensorForm):
            return value
        kind, kernel = self._case.kind, self.kernel
        if name in kind._OUTPUTS:
            tensor = kernel.device.buffer(value.shape, value.dtype, name)[: self._rows]
            kept = kernel.output(f"kept {name}", value.shape, value.dtype)
            self.leaving.append((tensor, kept[: self._rows]))
            return tensor
        self.inputs.add(name)
        if name in kind._FIXED:
            return self._drawn(name, name, value)
        tensor = kernel.device.buffer(value.shape, value.dtype, name)[: self._rows]
        self.arriving.append((self._drawn(f"given {name}", name, value)[: self._rows], tensor))
        return tensor

    def _drawn(self, buffer: str, name: str, form: TensorForm) -> Tensor:
        rows, *others = form.shape
        shape = (min(rows, _DISTINCT_ROWS), *others) if others else (rows,)
        values = self._random.standard_normal(shape, np.float32)
        if name == "weights":
            values /= math.sqrt(shape[-1])
        elif name in ("gate", "queries"):
            values *= 3
        elif self._case.kind is RmsNorm and others:
            # Where epsilon counts.
            values[1::2] *= _FAINT
        return self._filled(buffer, values, form.dtype, rows)

    def _filled(self, name: str, values: Array, dtype: Format, rows: int) -> Tensor:
        self.loader.blocks[name] = np.asarray(dtype.encode(values)), rows
        return self.kernel.device.buffer((rows, *values.shape[1:]), dtype, name)

    def _prefix(self, operands: dict[str, Any]) -> dict[str, Any]:
        """The rows follow a prefix that ends within a page, if the tables have room for one."""
        (count,), (_, size, *entry) = operands["pages"].shape, operands["cache"].shape
        room = min(operands["context"], count * size) - self._case.rows[1]
        self.inputs.add("pages")
        form = TensorForm((_DISTINCT_ROWS, size, *entry), operands["cache"].dtype)
        pages = self._random.integers(0, _DISTINCT_ROWS, count)
        return {
            "cache": self._operand("cache", form),
            "pages": self.kernel.input("pages", pages, int32),
            "context": self._rows + max(min(room, _PREFIX_TOKENS), 0),
        }

    def _paging(self, operands: dict[str, Any]) -> dict[str, Any]:
        """The first context is the longest that the tables hold, and the others are ragged."""
        kernel, random, sequences = self.kernel, self._random, self._case.rows[1]
        _, size, *entry = operands["cache"].shape
        bound = operands["longest"]
        longest = min(bound, operands["pages"].shape[1] * size, _LONGEST_CONTEXT)
        most = min(longest, max(_OTHER_TOKENS // sequences, 3 * size))
        contexts = [longest, 1, *random.integers(1, most + 1, sequences)][:sequences]
        count = ceil_div(longest, size)
        pages = random.integers(0, _DISTINCT_ROWS, (sequences, count))
        self.inputs |= {"contexts", "pages"}
        table = kernel.input("contexts", contexts, int32, control=True)
        form = TensorForm((_DISTINCT_ROWS, size, *entry), operands["cache"].dtype)
        return {
            "cache": self._operand("cache", form),
            "pages": kernel.input("pages", pages, int32)[: self._rows],
            "_contexts": table.reshape(sequences, 1)[: self._rows],
            "longest": kernel.load(table[0], 1, high(bound)),
        }
