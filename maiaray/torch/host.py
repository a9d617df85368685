"""The host's side of a kernel: what it writes into HBM before a run, and reads after it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from maiaray.emulator.isa.program import SourceLine
from maiaray.kernels.broadcast import lengths_of
from maiaray.lang import Kernel, Tensor
from maiaray.lang.host import Output
from maiaray.numerics.formats import Array
from maiaray.torch.graph import Origin
from maiaray.torch.placed import Placed, format_of, shape_of, stored


class Host:
    """`Kernel.input` and `Kernel.output` would need values at once, and a copy of each result."""

    def __init__(self, kernel: Kernel) -> None:
        self._kernel = kernel
        self._constants: dict[object, tuple[Tensor, Sequence[torch.Tensor]]] = {}
        self._names: dict[object, str] = {}

    def name(self, weight: torch.Tensor, name: str) -> None:
        """For its buffer, and those of its views."""
        self._names.setdefault(identity(weight)[0], name)

    def input(self, name: str, example: torch.Tensor) -> Placed:
        shape = shape_of(example)
        return Placed.of(self._buffer(name, shape, example.dtype), shape)

    def constant(self, parts: Sequence[torch.Tensor]) -> Tensor:
        """One for all chips, or one for each. Tied weights are stored once."""
        key = tuple(map(identity, parts))
        if key not in self._constants:
            name = f"{self._names.get(key[0][0], 'constant')} #{len(self._constants)}"
            self._constants[key] = self._buffer(name, shape_of(parts[0]), parts[0].dtype), parts
        return self._constants[key][0]

    def write(self, inputs: Mapping[str, torch.Tensor]) -> None:
        """These inputs and all constants, for the next run."""
        parts = {name: [each] for name, each in inputs.items()}
        parts |= {tensor.name: list(each) for tensor, each in self._constants.values()}
        for name in self._kernel._inputs.stored:
            if name in parts:
                self._kernel._inputs.stored[name] = [stored(each, name) for each in parts[name]]

    def fills_its_buffer(self, tensor: Tensor) -> bool:
        buffer = self._kernel._draft.buffers[tensor._block.storage.number]
        return tensor.size_bytes == buffer.size_bytes

    def want(self, tensor: Tensor) -> None:
        """Have runs return a tensor that fills its buffer."""
        size = math.prod(lengths_of(tensor))
        self._kernel._outputs[tensor.name] = Output(tensor.name, (size,), tensor.dtype)

    def read(self, x: Placed, outputs: Mapping[str, Array]) -> torch.Tensor:
        chips = self._kernel.chips
        lengths = dict(zip(x.axes, lengths_of(x.tensor), strict=False))
        parts = torch.from_numpy(outputs[x.tensor.name]).reshape(
            chips, *(lengths.get(axis, 1) for axis in x.order)
        )
        parts = parts.permute(0, *(1 + x.order.index(axis) for axis in range(len(x.shape))))
        if x.split is None:
            return parts[0].expand(x.shape)
        part = [n // chips if axis == x.split else n for axis, n in enumerate(x.shape)]
        return torch.cat([each.expand(part) for each in parts], x.split)

    @contextmanager
    def crediting(self, origin: Origin) -> Iterator[None]:
        """Traces and findings give the module's line for the body's instructions."""
        self._kernel._draft.translated = SourceLine(origin.file, origin.line)
        try:
            yield
        finally:
            self._kernel._draft.translated = None

    def _buffer(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        tensor = self._kernel.device.buffer(shape, format_of(dtype), name)
        # The checks count it as written, even in a run without values.
        self._kernel._inputs.stored[name] = [np.empty(0, tensor.dtype.storage)]
        return tensor


def identity(tensor: torch.Tensor) -> tuple[object, ...]:
    """Equal for the same view of the same memory, even on the meta device."""
    memory = tensor.untyped_storage()._cdata
    return memory, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype
