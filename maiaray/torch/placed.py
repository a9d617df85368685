"""A PyTorch tensor as it lies on the chips."""

from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch

from maiaray.lang import Tensor

Shape = tuple[int, ...]
Operand: TypeAlias = "Placed | torch.Tensor"
"""A constant stays on the host until an operator says how it wants it laid out."""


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
