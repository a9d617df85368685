"""A PyTorch tensor as it lies on the chips, and the formats in which they store its types."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import torch

from maiaray.errors import InputError, ProgramError
from maiaray.lang import Format, Tensor, bf16, fp16, fp32, int8, int16, int32, uint8
from maiaray.numerics.formats import Array

Shape = tuple[int, ...]
Operand: TypeAlias = "Placed | torch.Tensor"
"""A constant stays on the host until an operator says how it wants it laid out."""
FORMATS = {
    torch.float32: fp32,
    torch.bfloat16: bf16,
    torch.float16: fp16,
    torch.int64: int32,
    torch.int32: int32,
    torch.int16: int16,
    torch.int8: int8,
    torch.uint8: uint8,
    torch.bool: uint8,
}


@dataclass(frozen=True)
class Placed:
    """Permuting or expanding one moves nothing, until an operator needs another order."""

    tensor: Tensor
    """Without axes of length 1."""
    axes: Shape
    """Which of PyTorch's axes each of the tensor's is. It stretches along any others."""
    shape: Shape
    """PyTorch's, over all chips. A single number has (1,)."""
    split: int | None = None
    """The axis of which each chip has an equal part. Otherwise every chip has everything."""

    @classmethod
    def of(
        cls,
        tensor: Tensor,
        shape: Sequence[int],
        order: Sequence[int] | None = None,
        split: int | None = None,
    ) -> "Placed":
        """From a tensor that has all the axes, in `order`."""
        order = range(len(tensor.shape)) if order is None else order
        long = [length != 1 for length in tensor.shape]
        axes = tuple(axis for axis, is_long in zip(order, long, strict=True) if is_long)
        kept = tensor[tuple(slice(None) if is_long else 0 for is_long in long)]
        return cls(kept, axes, tuple(shape), split)

    @property
    def order(self) -> Shape:
        """An order of all axes in which it can be read as it lies."""
        held = iter(self.axes)
        return tuple(next(held) if axis in self.axes else axis for axis in range(len(self.shape)))


def expanded(x: Operand, shape: Sequence[int]) -> Operand:
    if not isinstance(x, Placed):
        return x.expand(*shape)
    added = len(shape) - len(x.shape)
    split = None if x.split is None else x.split + added
    return Placed(x.tensor, tuple(axis + added for axis in x.axes), tuple(shape), split)


def permuted(x: Operand, dims: Sequence[int]) -> Operand:
    if not isinstance(x, Placed):
        return x.permute(*dims)
    dims = [each % len(x.shape) for each in dims] or [0]
    split = None if x.split is None else dims.index(x.split)
    return Placed(x.tensor, tuple(map(dims.index, x.axes)), tuple(x.shape[a] for a in dims), split)


def shape_of(x: Operand) -> Shape:
    return tuple(x.shape) or (1,)


def split_of(*operands: Operand, whole: Container[int] = ()) -> int | None:
    """The axis along which the first that is split is, unless that axis is needed `whole`."""
    splits = (each.split for each in operands if isinstance(each, Placed))
    split = next((split for split in splits if split is not None), None)
    return None if split in whole else split


def order_of(*operands: Operand) -> Shape:
    """That of the largest, which is the dearest to turn. All have as many axes."""
    placed = [each for each in operands if isinstance(each, Placed)]
    if not placed:
        return tuple(range(len(shape_of(operands[0]))))
    return max(placed, key=lambda each: (len(each.axes), each.tensor.size)).order


def format_of(dtype: torch.dtype) -> Format:
    if dtype not in FORMATS:
        raise ProgramError(f"the chips do not compute in {dtype}.")
    return FORMATS[dtype]


def stored(tensor: torch.Tensor, what: str) -> Array:
    """Its bytes, which it shares if it can."""
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.int64:
        if len(lost := tensor[tensor.int() != tensor]):
            raise InputError(f"{what} holds {lost[0]}, but the chips' integers have 32 bits.")
        tensor = tensor.int()
    return np.atleast_1d(bytes_of(tensor).view(format_of(tensor.dtype).storage))


def bytes_of(tensor: torch.Tensor) -> Array:
    flat = tensor.detach().cpu().contiguous().as_strided([tensor.numel()], [1])
    array: Array = flat.view(torch.uint8).numpy()
    return array
