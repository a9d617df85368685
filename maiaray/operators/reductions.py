"""Operators along one axis: reductions, top-k, softmax and the norms.

An axis that fits a tile takes one pass over HBM. A longer one is cut into pieces, whose partial
results are reduced in turn.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from maiaray.errors import ProgramError
from maiaray.kernels.broadcast import Pieces, map_blocks, viewed
from maiaray.lang import Format, Int, Tensor, Value, ceil_div, fp32, int32, round_up
from maiaray.operators.context import (
    Context,
    axis_of,
    common_format,
    float_format,
    precision_for,
    shape_of,
)

_LEAST_COLUMNS = 32
"""Of a block that is reduced down its rows."""
_LEAST_PIECE = 1024
_PADDING_BYTES = 64
_MOST_POSITIONS = 1 << 24
"""FP32 lanes count exactly this far."""

Fold = Callable[[Value, int], Value]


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
        precision = fp32 if name == "mean" else precision_for([x], [])
        fold: Fold = getattr(Value, "sum" if name == "mean" else name)
        while len(axes) > 1:
            last, shape = axes.pop(), shape_of(x)
            joined = (*shape[: last - 1], shape[last - 1] * shape[last], 1, *shape[last + 1 :])
            view = viewed(x, *joined) if axes[-1] == last - 1 and last < len(shape) - 1 else None
            if view is None:
                view = context.scratch((*shape[:last], 1, *shape[last + 1 :]), precision)
                _fold(context, fold, [x], view, last, precision=precision)
            x = view
        after = (lambda total: total / count) if name == "mean" else _same
        _fold(context, fold, [x], kept, axes[0], after=after, precision=precision)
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


def softmax(
    context: Context,
    x: Tensor,
    axis: int = -1,
    *,
    log: bool = False,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The softmax along an axis, or its logarithm."""
    axis = axis_of(shape_of(x), axis)
    out = context.result(shape_of(x), float_format(x), dtype, out)

    def weigh(value: Value, top: Value) -> Value:
        return (value - top).exp()

    def normalised(value: Value, top: Value, mass: Value, weight: Value | None = None) -> Value:
        if log:
            return value - top - mass.log()
        return (weigh(value, top) if weight is None else weight) * (1 / mass)

    (source, target), along = _turned([x, out], axis)

    def program(value: Value) -> Value:
        weight = weigh(value, top := value.max(along))
        return normalised(value, top, weight.sum(along), weight)

    if shape_of(x)[axis] <= _most(context, [source], target, along):
        map_blocks(context.space, program, [source], [target], whole=along)
    else:
        top = _statistic(context, Value.max, [x], axis)
        mass = _statistic(context, Value.sum, [x, top], axis, weigh)
        map_blocks(context.space, normalised, [x, top, mass], [out])
    return out


def layer_norm(
    context: Context,
    x: Tensor,
    gain: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    epsilon: float = 1e-5,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`(x - mean) / sqrt(variance + epsilon) * gain + bias`, along the last axis."""
    out = context.result(shape_of(x), float_format(x), dtype, out)
    _normalise(context, x, gain, bias, epsilon, out, centred=True)
    return out


def rms_norm(
    context: Context,
    x: Tensor,
    gain: Tensor | None = None,
    *,
    epsilon: float = 1e-6,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """`x / sqrt(mean(x * x) + epsilon) * gain`, along the last axis."""
    out = context.result(shape_of(x), float_format(x), dtype, out)
    _normalise(context, x, gain, None, epsilon, out, centred=False)
    return out


def _normalise(
    context: Context,
    x: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    out: Tensor,
    centred: bool,
) -> None:
    length, last = shape_of(x)[-1], len(x.shape) - 1
    affine = [each for each in (gain, bias) if each is not None]
    for each in affine:
        if shape_of(each) != (length,):
            raise ProgramError(f"{each.name} has shape {each.shape}, not ({length},).")
    if not length:
        return

    def scaled(deviation: Value, squares: Value, *terms: Value) -> Value:
        normed = deviation * (squares / length + epsilon).rsqrt()
        normed = normed if gain is None else normed * terms[0]
        return normed if bias is None else normed + terms[-1]

    def program(value: Value, *terms: Value) -> Value:
        value = value - value.mean() if centred else value
        return scaled(value, (value**2).sum(), *terms)

    if length <= _most(context, [x, *affine], out, -1):
        map_blocks(context.space, program, [x, *affine], [out], whole=-1)
    elif centred:
        mean = _statistic(context, Value.sum, [x], last, after=lambda total: total / length)
        squares = _statistic(context, Value.sum, [x, mean], last, lambda v, m: (v - m) ** 2)
        inputs = [x, mean, squares, *affine]
        map_blocks(context.space, lambda v, m, *rest: scaled(v - m, *rest), inputs, [out])
    else:
        squares = _statistic(context, Value.sum, [x], last, lambda value: value**2)
        map_blocks(context.space, scaled, [x, squares, *affine], [out])


def _same(value: Value) -> Value:
    return value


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


def _statistic(
    context: Context,
    fold: Fold,
    inputs: list[Tensor],
    axis: int,
    before: Callable[..., Value] = _same,
    after: Callable[[Value], Value] = _same,
) -> Tensor:
    shape = shape_of(inputs[0])
    result = context.scratch((*shape[:axis], 1, *shape[axis + 1 :]), fp32)
    _fold(context, fold, inputs, result, axis, before, after)
    return result


def _fold(
    context: Context,
    fold: Fold,
    inputs: list[Tensor],
    out: Tensor,
    axis: int,
    before: Callable[..., Value] = _same,
    after: Callable[[Value], Value] = _same,
    precision: Format = fp32,
) -> None:
    """`out = after(fold(before(*inputs)))` along an axis, which `out` has with length 1."""
    (out, *inputs), along = _turned([out, *inputs], axis)
    shape = list(shape_of(inputs[0]))
    length, most = shape[along], _most(context, inputs, None, along)
    if length <= most:

        def program(*values: Value) -> Value:
            return after(fold(before(*values), along))

        map_blocks(context.space, program, inputs, [out], whole=along, precision=precision)
        return
    pieces = Pieces(_piece_width(context, inputs[0], along, most, 1))
    shape[along] = ceil_div(length, pieces.width)
    partials = context.scratch(shape, precision)

    def part(_: Int, *values: Value) -> Value:
        return fold(before(*values), along)

    map_blocks(
        context.space, part, inputs, [partials], whole=along, pieces=pieces, precision=precision
    )
    _fold(context, fold, [partials], out, len(shape) + along, after=after, precision=precision)


def _top_k(context: Context, x: Tensor, k: int, best: Tensor, positions: Tensor) -> None:
    precision = precision_for([x], [])
    if precision is fp32 and shape_of(x)[-1] > _MOST_POSITIONS:
        raise ProgramError(f"FP32 counts positions exactly only to {_MOST_POSITIONS}.")

    def program(start: Int, values: Value, *earlier: Value) -> tuple[Value, Value]:
        top, where = values.top_k(k)
        return top, earlier[0].take(where) if earlier else where + start

    inputs = [x]
    while (shape := shape_of(inputs[0]))[-1] > (most := _most(context, inputs, None, -1)):
        pieces = Pieces(_piece_width(context, inputs[0], -1, most, k), k)
        fewer = (*shape[:-1], ceil_div(shape[-1], pieces.width) * k)
        outputs = [context.scratch(fewer, precision), context.scratch(fewer, int32)]
        map_blocks(
            context.space, program, inputs, outputs, whole=-1, pieces=pieces, precision=precision
        )
        inputs = outputs

    def last(*values: Value) -> Any:
        return program(0, *values)

    map_blocks(context.space, last, inputs, [best, positions], whole=-1, precision=precision)


def _turned(tensors: Sequence[Tensor], axis: int) -> tuple[list[Tensor], int]:
    """Views in which `axis` is last or last but one, and which of those it is."""
    last = len(tensors[0].shape) - 1
    if axis == last:
        return list(tensors), -1
    order = [each for each in range(last) if each != axis]
    return [each.permute(*order, axis, last) for each in tensors], -2


def _most(context: Context, inputs: Sequence[Tensor], out: Tensor | None, along: int) -> int:
    """How much of an axis a tile can take at once, in any format."""
    space, tiles = context.space, context.kernel.tile.count
    room = space.activations.tile_bytes(tiles) // len(inputs)
    if out is not None:
        room = min(room, space.results.tile_bytes(tiles))
    each_bytes = fp32.group_bytes
    if along == -2:
        group_bytes = max(each.dtype.group_bytes for each in (*inputs, out or inputs[0]))
        each_bytes = max(min(shape_of(inputs[0])[-1], _LEAST_COLUMNS) * each_bytes, group_bytes)
    return max((room - _PADDING_BYTES) // each_bytes, 1)


def _piece_width(context: Context, x: Tensor, along: int, most: int, results: int) -> int:
    """Enough pieces for every tile, each of which holds at least the results that it gives."""
    kernel, length = context.kernel, shape_of(x)[along]
    group = x.dtype.group if along == -1 else 1
    fair = max(ceil_div(length, kernel.cluster.count * kernel.tile.count), _LEAST_PIECE)
    widest = most - most % group
    wanted = min(round_up(max(fair, 4 * results), group), widest)
    for width in (*range(wanted, 2 * results - 1, -group), *range(widest, wanted, -group)):
        if not 0 < length % width < results:
            return int(width)
    raise context.space.too_small(f"a piece of {x.name} that is twice the {results} it gives")
