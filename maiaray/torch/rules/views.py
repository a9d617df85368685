"""Operators that only rearrange. Most move nothing."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from maiaray.kernels.broadcast import viewed
from maiaray.torch.builder import Builder
from maiaray.torch.graph import aten
from maiaray.torch.placed import (
    Operand,
    Placed,
    Shape,
    expanded,
    order_of,
    permuted,
    shape_of,
    split_of,
)
from maiaray.torch.rules.table import Call, rule


def reshaped(builder: Builder, x: Operand, shape: Sequence[int]) -> Operand:
    if not isinstance(x, Placed):
        return x.reshape(*shape)
    split = _split_after(x, shape, builder.chips)
    x = builder.whole(x) if split is None else x
    old, new = builder.local(x.shape, x.split), builder.local(shape, split)
    runs = [run for run in _runs(old, new) if set(run[0]) & set(x.axes)]
    runs.sort(key=lambda run: min(x.axes.index(axis) for axis in run[0] if axis in x.axes))
    if tuple(axis for before, _ in runs for axis in before) == x.axes:
        axes = tuple(axis for _, after in runs for axis in after)
        if view := viewed(x.tensor, *([new[axis] for axis in axes] or [1])):
            return Placed(view, axes, tuple(shape), split)
    tensor = builder.ops.reshape(builder.fetch(x, split=x.split), *new)
    return Placed.of(tensor, shape, split=split)


def sliced(builder: Builder, x: Placed, axis: int, span: slice) -> Placed:
    axis %= len(x.shape)
    x, span = builder.whole(x) if x.split == axis else x, slice(*span.indices(x.shape[axis]))
    shape = (*x.shape[:axis], len(range(x.shape[axis])[span]), *x.shape[axis + 1 :])
    if axis not in x.axes:
        return replace(x, shape=shape)
    part = x.tensor[(*[slice(None)] * x.axes.index(axis), span)]
    return Placed.of(part, shape, x.axes, x.split)


@rule(aten.cat.default)
def joined(call: Call, parts: Sequence[Operand], axis: int) -> Operand:
    parts = [each for each in parts if math.prod(each.shape)]
    axis %= len(parts[0].shape)
    if len(parts) == 1 and isinstance(parts[0], Placed) and parts[0].tensor.dtype is call.dtype:
        return parts[0]
    order, split = order_of(*parts), split_of(*parts, whole=[axis])
    tensors = [call.builder.fetch(each, order, split) for each in parts]
    shape = list(shape_of(parts[0]))
    shape[axis] = sum(each.shape[axis] for each in parts)
    result = call.ops.concat(tensors, order.index(axis), dtype=call.dtype)
    return Placed.of(result, shape, order, split)


def _split_after(x: Placed, shape: Sequence[int], chips: int) -> int | None:
    """The new axis whose equal parts are the same elements, as heads are of a layer's columns."""
    if x.split is None:
        return None
    before = math.prod(x.shape[: x.split])
    fits = (a for a, n in enumerate(shape) if math.prod(shape[:a]) == before and n % chips == 0)
    return next(fits, None)


def _runs(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold the same elements, less those of 1."""
    olds, news = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (old, new))
    while olds:
        before, after = [olds.pop(0)], [news.pop(0)]
        while short := math.prod(old[a] for a in before) - math.prod(new[a] for a in after):
            after.append(news.pop(0)) if short > 0 else before.append(olds.pop(0))
        yield before, after


@rule(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@rule(aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims)
def _reshape(call: Call, x: Operand, *_: Any) -> Operand:
    return reshaped(call.builder, x, call.shape)


@rule(aten.expand.default)
def _expand(call: Call, x: Operand, *_: Any, **__: Any) -> Operand:
    return expanded(x, call.shape)


@rule(aten.permute.default)
def _permute(call: Call, x: Operand, dims: Sequence[int]) -> Operand:
    return permuted(x, dims)


@rule(aten.slice.Tensor)
def _slice(call: Call, x: Placed, axis: int, *span: int | None) -> Operand:
    return sliced(call.builder, x, axis, slice(*span))


@rule(aten.select.int)
def _select(call: Call, x: Placed, axis: int, index: int) -> Operand:
    part = sliced(call.builder, x, axis, slice(index, index + 1 or None))
    return reshaped(call.builder, part, call.shape)


@rule(aten.split_with_sizes.default)
def _split(call: Call, x: Placed, lengths: Sequence[int], axis: int) -> list[Operand]:
    x = call.builder.whole(x) if x.split == axis % len(x.shape) else x
    spans = (slice(sum(lengths[:n]), sum(lengths[: n + 1])) for n in range(len(lengths)))
    return [sliced(call.builder, x, axis, span) for span in spans]
