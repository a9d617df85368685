"""What all operators share: the SRAM that they stream through, and the HBM of their results."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from maiaray.errors import ProgramError
from maiaray.kernels.broadcast import copy_blocks, lengths_of, viewed
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Format, Kernel, Tensor, bf16, fp16, fp32, int32, uint32

Shape = tuple[int, ...]


class Context:
    def __init__(self, kernel: Kernel, sram: float) -> None:
        self.kernel = kernel
        self.space = Workspace(kernel, sram)
        self.label = ""
        """Of the operator being written."""
        self.results: dict[str, Tensor] = {}
        self._scratch: list[Tensor] = []
        self._spare: dict[tuple[str, Shape, Format], list[Tensor]] = defaultdict(list)
        self._freed: set[Tensor] = set()
        self._buffers = 0

    def result(
        self, shape: Sequence[int], default: Format, dtype: Format | None, out: Tensor | None
    ) -> Tensor:
        """`out` if it suits, or else a new tensor. One of no axes has shape (1,)."""
        shape = tuple(shape) or (1,)
        if dtype is not None and not isinstance(dtype, Format):
            raise ProgramError(f"{dtype!r} is not one of the formats in maiaray.lang.")
        if out is None:
            out = self._take("result", shape, dtype or default)
            self.results[out.name] = out
        elif lengths_of(out) != shape:
            raise ProgramError(f"the result has shape {shape}, but `out` has {out.shape}.")
        elif dtype not in (None, out.dtype):
            raise ProgramError(f"`dtype` is {dtype}, but `out` is {out.dtype}.")
        return out

    def require_usable(self, tensors: Sequence[Tensor]) -> None:
        self.kernel._require_uniform(tensors)
        for tensor in tensors:
            if tensor in self._freed:
                raise ProgramError(f"{tensor.name} has been freed.")

    def free(self, tensor: Tensor) -> None:
        if (whole := self.results.pop(tensor.name, None)) is None:
            raise ProgramError(f"{tensor.name} is not an operator's result, or is already free.")
        self._freed.update((tensor, whole))
        self._spare["result", lengths_of(whole), whole.dtype].append(whole[...])

    def scratch(self, shape: Sequence[int], dtype: Format) -> Tensor:
        """A tensor that lasts until the operator ends."""
        self._scratch.append(self._take("scratch", tuple(shape), dtype))
        return self._scratch[-1]

    def release_scratch(self) -> None:
        for tensor in self._scratch:
            self._spare["scratch", lengths_of(tensor), tensor.dtype].append(tensor)
        self._scratch.clear()

    def copied(self, tensor: Tensor, dtype: Format) -> Tensor:
        """A scratch copy without gaps."""
        copy = self.scratch(lengths_of(tensor), dtype)
        copy_blocks(self.space, tensor, copy)
        return copy

    def reshaped(self, tensor: Tensor, *shape: int) -> Tensor:
        """A view in another shape, or failing that a scratch copy with the same values."""
        view = viewed(tensor, *shape)
        if view is not None:
            return view
        regrouped = tensor.dtype.group > 1 and shape[-1] != tensor.shape[-1]
        return self.copied(tensor, fp32 if regrouped else tensor.dtype).reshape(*shape)

    def _take(self, kind: str, shape: Shape, dtype: Format) -> Tensor:
        if spare := self._spare[kind, shape, dtype]:
            return spare.pop()
        self._buffers += 1
        return self.kernel.device.buffer(
            shape, dtype, f"{kind} {self._buffers} of {self.label}{self.space.suffix}"
        )


def shape_of(tensor: Tensor) -> Shape:
    if not isinstance(tensor, Tensor):
        raise ProgramError(f"an operand is a tensor in HBM, not {type(tensor).__name__}.")
    return lengths_of(tensor)


def joint_shape(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ProgramError(f"the shapes {listed} do not broadcast.") from None


def axis_of(shape: Sequence[object], axis: int) -> int:
    if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
        raise ProgramError(f"a tensor of shape {shape} has no axis {axis!r}.")
    return axis % len(shape)


def float_format(*tensors: Tensor) -> Format:
    """What a floating-point result of these is stored in, by default."""
    floats = {each.dtype for each in tensors if not each.dtype.is_integer}
    if floats == {fp16}:
        return fp16
    return fp32 if not floats or floats & {fp32, fp16} else bf16


def common_format(*tensors: Tensor) -> Format:
    """As `float_format`, but integers stay integers."""
    if not all(each.dtype.is_integer for each in tensors):
        return float_format(*tensors)
    return uint32 if any(each.dtype is uint32 for each in tensors) else int32


def precision_for(inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> Format:
    """FP32, unless only integers come and go, which it might round."""
    common = common_format(*inputs, *outputs)
    if loses_signs(common, inputs):
        raise ProgramError("no lanes hold both uint32 and signed integers. Give a `precision`.")
    return common if common.is_integer else fp32


def loses_signs(dtype: Format, tensors: Sequence[Tensor]) -> bool:
    return dtype is uint32 and any(each.dtype.storage.kind == "i" for each in tensors)
