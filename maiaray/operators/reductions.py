"""Reductions and top-k."""

import math
from collections.abc import Callable, Sequence
from functools import partial

from maiaray.errors import ProgramError
from maiaray.kernels.broadcast import Pieces, map_blocks, viewed
from maiaray.lang import Format, Int, Tensor, Value, ceil_div, fp32, int32
from maiaray.operators.context import (
    Context,
    axis_of,
    common_format,
    float_format,
    precision_for,
    shape_of,
)
from maiaray.operators.folding import Fold, fold_along, most_at_once, piece_width, unchanged

_MOST_POSITIONS = 1 << 24
"""FP32 lanes count exactly this far."""


def reduction(name: str) -> Callable[..., Tensor]:
    def reduce(
        context: Context,
        x: Tensor,
        axis: int | Sequence[int] | None = None,
        *,
        keepdims: bool = False,
        dtype: Format | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        shape = shape_of(x)
        given = (
            range(len(shape)) if axis is None else axis if isinstance(axis, Sequence) else [axis]
        )
        axes = sorted({axis_of(shape, each) for each in given})
        count = math.prod(shape[each] for each in axes)
        if len(axes) != len(given) or not axes or not count:
            raise ProgramError(f"cannot reduce a tensor of shape {shape} along {axis}.")
        default = float_format(x) if name == "mean" else common_format(x)
        out, kept = _reduced(context, shape, axes, keepdims, default, dtype, out)
        in_floats = name == "mean" or not out.dtype.is_integer
        precision = fp32 if in_floats else precision_for([x], [])
        fold: Fold = getattr(Value, "sum" if name == "mean" else name)
        while len(axes) > 1:
            last, shape = axes.pop(), shape_of(x)
            joined = (*shape[: last - 1], shape[last - 1] * shape[last], 1, *shape[last + 1 :])
            view = viewed(x, *joined) if axes[-1] == last - 1 and last < len(shape) - 1 else None
            if view is None:
                view = context.scratch((*shape[:last], 1, *shape[last + 1 :]), precision)
                fold_along(context, fold, [x], view, last, precision=precision)
            x = view
        after = (lambda total: total / count) if name == "mean" else unchanged
        fold_along(context, fold, [x], kept, axes[0], after=after, precision=precision)
        return out

    reduce.__doc__ = f"The {name} along one axis, several, or all, as in NumPy."
    return reduce


def top_k(
    context: Context, x: Tensor, k: int, *, out: tuple[Tensor, Tensor] | None = None
) -> tuple[Tensor, Tensor]:
    """The `k` largest along the last axis, largest first, and their int32 positions."""
    *leading, length = shape_of(x)
    if not isinstance(k, int) or not 1 <= k <= length:
        raise ProgramError(f"there are no top {k!r} of {length} values.")
    if out is not None and (not isinstance(out, Sequence) or len(out) != 2):
        raise ProgramError("`out` is a pair of tensors, for the values and the positions.")
    best, positions = (
        context.result((*leading, k), default, None, given)
        for default, given in zip((common_format(x), int32), out or (None, None), strict=True)
    )
    _top_k(context, x, k, best, positions)
    return best, positions


def argmax(
    context: Context, x: Tensor, *, keepdims: bool = False, out: Tensor | None = None
) -> Tensor:
    """Where the largest value along the last axis is; the lowest position among equals."""
    shape = shape_of(x)
    if not shape[-1]:
        raise ProgramError("an empty axis has no largest value.")
    out, kept = _reduced(context, shape, [len(shape) - 1], keepdims, int32, None, out)
    _top_k(context, x, 1, context.scratch(shape_of(kept), common_format(x)), kept)
    return out


def _reduced(
    context: Context,
    shape: Sequence[int],
    axes: Sequence[int],
    keepdims: bool,
    default: Format,
    dtype: Format | None,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """The result of a reduction, and a view of it in which the reduced axes have length 1."""
    kept = [1 if axis in axes else length for axis, length in enumerate(shape)]
    dropped = [length for axis, length in enumerate(shape) if axis not in axes]
    out = context.result(kept if keepdims else dropped, default, dtype, out)
    if keepdims or not dropped:
        return out, out.reshape(*kept) if not dropped else out
    if out.dtype.group > 1 and len(shape) - 1 in axes:
        raise ProgramError(f"{out.dtype} is written in whole groups. Reduce first, and then cast.")
    return out, out[tuple(None if axis in axes else slice(None) for axis in range(len(shape)))]


def _top_k(context: Context, x: Tensor, k: int, best: Tensor, positions: Tensor) -> None:
    precision = precision_for([x], [])
    if precision is fp32 and shape_of(x)[-1] > _MOST_POSITIONS:
        raise ProgramError(f"FP32 counts positions exactly only to {_MOST_POSITIONS}.")

    def program(start: Int, values: Value, *earlier: Value) -> tuple[Value, Value]:
        top, where = values.top_k(k)
        return top, earlier[0].take(where) if earlier else where + start

    inputs = [x]
    while (shape := shape_of(inputs[0]))[-1] > (most := most_at_once(context, inputs, None, -1)):
        pieces = Pieces(piece_width(context, inputs[0], -1, most, k), k)
        fewer = (*shape[:-1], ceil_div(shape[-1], pieces.width) * k)
        outputs = [context.scratch(fewer, precision), context.scratch(fewer, int32)]
        map_blocks(
            context.space, program, inputs, outputs, whole=-1, pieces=pieces, precision=precision
        )
        inputs = outputs

    last = partial(program, 0)
    map_blocks(context.space, last, inputs, [best, positions], whole=-1, precision=precision)
