"""Operators that only move elements, and convert them on the way."""

import math
from collections.abc import Sequence
from typing import Literal

from maiaray.errors import ProgramError
from maiaray.kernels.broadcast import copy_blocks, viewed
from maiaray.kernels.factor import is_scaled
from maiaray.kernels.grid import OPERAND_AXES
from maiaray.kernels.workspace import RESULTS, nth
from maiaray.lang import Format, Tensor, bf16, ceil_div, fp32, int32
from maiaray.operators.context import Context, axis_of, common_format, loses_signs, shape_of


def copy(context: Context, x: Tensor, *, out: Tensor | None = None) -> Tensor:
    """The same elements in a new tensor without gaps, or in `out` and its format."""
    out = context.result(shape_of(x), x.dtype, None, out)
    copy_blocks(context.space, x, out)
    return out


def cast(
    context: Context,
    x: Tensor,
    dtype: Format,
    *,
    rounding: Literal["nearest", "stochastic"] = "nearest",
    saturate: bool | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Convert to any format. An MX format quantises, and a sparse one prunes."""
    out = context.result(shape_of(x), x.dtype, dtype, out)
    copy_blocks(context.space, x, out, rounding=rounding, saturate=saturate)
    return out


def reshape(context: Context, x: Tensor, *shape: int) -> Tensor:
    """A view in another shape, or a copy if `x` has gaps. One length may be -1."""
    size, known = math.prod(shape_of(x)), math.prod(each for each in shape if each != -1)
    new = tuple(size // known if each == -1 and known else each for each in shape)
    if not new or shape.count(-1) > 1 or min(new) < 0 or math.prod(new) != size:
        raise ProgramError(f"cannot reshape {x.name} from {x.shape} to {shape}.")
    if (view := viewed(x, *new)) is not None:
        return view
    regrouped = x.dtype.group > 1 and new[-1] != x.shape[-1]
    out = context.result(shape_of(x), _ungrouped(x.dtype) if regrouped else x.dtype, None, None)
    return copy(context, x, out=out).reshape(*new)


def permute(
    context: Context, x: Tensor, *axes: int, dtype: Format | None = None, out: Tensor | None = None
) -> Tensor:
    """A copy with the axes in another order."""
    shape = shape_of(x)
    order, last = [axis_of(shape, axis) for axis in axes], len(shape) - 1
    if sorted(order) != list(range(len(shape))):
        raise ProgramError(f"{axes} is not an order of {len(shape)} axes.")
    default = x.dtype if order[-1] == last else _regroupable(x.dtype)
    out = context.result([shape[axis] for axis in order], default, dtype, out)
    if order[-1] == last:
        copy_blocks(context.space, x.permute(*order), out)
        return out
    others = [axis for axis in order[:-1] if axis != last]
    source = x.permute(*others, order[-1], last)
    target = out.permute(*map(order.index, (*others, last)), last)
    copy_blocks(context.space, source, target, transpose=True)
    return out


def transpose(
    context: Context,
    x: Tensor,
    first: int = -2,
    second: int = -1,
    *,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """A copy with two axes swapped."""
    shape = shape_of(x)
    order, first, second = list(range(len(shape))), axis_of(shape, first), axis_of(shape, second)
    order[first], order[second] = second, first
    return permute(context, x, *order, dtype=dtype, out=out)


def concat(
    context: Context,
    tensors: Sequence[Tensor],
    axis: int = 0,
    *,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Tensors end to end along an axis."""
    if not isinstance(tensors, Sequence) or not tensors:
        raise ProgramError("give a list of at least one tensor.")
    shapes = [shape_of(each) for each in tensors]
    axis = axis_of(shapes[0], axis)
    if len({(len(each), *each[:axis], *each[axis + 1 :]) for each in shapes}) > 1:
        raise ProgramError(f"the shapes {shapes} differ on other axes than {axis}.")
    lengths, is_last = [each[axis] for each in shapes], axis == len(shapes[0]) - 1

    def splits_groups(dtype: Format) -> bool:
        return is_last and any(length % dtype.group for length in lengths[:-1])

    default = tensors[0].dtype
    if any(each.dtype is not default for each in tensors):
        default = common_format(*tensors)
        if dtype is None and out is None and loses_signs(default, tensors):
            raise ProgramError("no format holds both uint32 and signed integers. Give a `dtype`.")
    elif splits_groups(default):
        default = _regroupable(default)
    shape = (*shapes[0][:axis], sum(lengths), *shapes[0][axis + 1 :])
    out = context.result(shape, default, dtype, out)
    joined, first = context.scratch(shape, fp32) if splits_groups(out.dtype) else out, 0
    for tensor, length in zip(tensors, lengths, strict=True):
        where = (*[slice(None)] * axis, slice(first, first + length))
        copy_blocks(context.space, tensor, joined[where])
        first += length
    if joined is not out:
        copy_blocks(context.space, joined, out)
    return out


def gather(
    context: Context,
    table: Tensor,
    indices: Tensor,
    *,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`table[indices]`, as in an embedding. An index outside the table is an error."""
    (_, *row), count = shape_of(table), math.prod(shape_of(indices))
    if not indices.dtype.is_integer:
        raise ProgramError(f"indices are integers, but {indices.name} is {indices.dtype}.")
    default = table.dtype if row else _regroupable(table.dtype)
    out = context.result((*shape_of(indices), *row), default, dtype, out)
    if not math.prod(shape_of(out)):
        return out
    if indices.dtype is not int32:
        indices = context.copied(indices, int32)
    indices = context.reshaped(indices, count)
    if not row and table.dtype.group > 1:
        table = context.copied(table, fp32)
    if len(row) >= OPERAND_AXES:
        row = [math.prod(row[:-1]), row[-1]]
        table = context.reshaped(table, shape_of(table)[0], *row)
    direct = viewed(out, count, *row) if out.dtype is table.dtype else None
    rows = direct or context.scratch((count, *row), table.dtype)
    cluster = context.kernel.cluster
    share = ceil_div(count, cluster.count)
    ours = nth(cluster.index, share)
    # An engine cannot overlap loads from a buffer that it also writes, as the activations' would.
    cluster.dma[RESULTS % cluster.dma_engines].gather(table, indices[ours], rows[ours])
    if direct is None:
        copy_blocks(context.space, rows.reshape(*out.shape), out)
    return out


def scatter(
    context: Context, table: Tensor, indices: Tensor, rows: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """A copy of `table` in which `table[indices] = rows`. Of equal indices, the last counts."""
    (length, *row), count = shape_of(table), math.prod(shape_of(indices))
    if not indices.dtype.is_integer or shape_of(rows) != (*shape_of(indices), *row):
        raise ProgramError(f"cannot put {rows!r} into {table!r} at {indices!r}.")
    out = context.result(shape_of(table), table.dtype, None, out)
    width = math.prod(row)
    direct = viewed(out, length, width) if out.dtype.group == 1 else None
    target = direct or context.scratch((length, width), _ungrouped(out.dtype))
    copy_blocks(context.space, table, target.reshape(length, *row))
    if count and width:
        indices = indices if indices.dtype is int32 else context.copied(indices, int32)
        rows = rows if rows.dtype is target.dtype else context.copied(rows, target.dtype)
        indices, rows = context.reshaped(indices, count), context.reshaped(rows, count, width)
        # One engine, since two would race for a row that is named twice.
        context.kernel.device.dma.scatter(rows, indices, target)
    if direct is None:
        copy_blocks(context.space, target.reshape(length, *row), out)
    return out


def _ungrouped(dtype: Format) -> Format:
    """A format without groups that holds the same values."""
    if dtype.group == 1:
        return dtype
    return bf16 if dtype.element_bits <= 8 or dtype.name.startswith(bf16.name) else fp32


def _regroupable(dtype: Format) -> Format:
    """A format that keeps these values whatever their neighbours become."""
    return _ungrouped(dtype) if dtype.is_sparse or is_scaled(dtype) else dtype
