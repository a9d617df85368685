"""Softmax and the norms, which scale each element by statistics of its axis."""

from collections.abc import Callable

from maiaray.errors import ProgramError
from maiaray.kernels.broadcast import map_blocks
from maiaray.lang import Format, Tensor, Value, fp32
from maiaray.operators.context import Context, axis_of, float_format, shape_of
from maiaray.operators.folding import Fold, fold_along, most_at_once, turned, unchanged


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

    (source, target), along = turned([x, out], axis)

    def program(value: Value) -> Value:
        weight = weigh(value, top := value.max(along))
        return normalised(value, top, weight.sum(along), weight)

    if shape_of(x)[axis] <= most_at_once(context, [source], target, along):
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
    return _normalise(context, x, gain, bias, epsilon, dtype, out, centred=True)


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
    return _normalise(context, x, gain, None, epsilon, dtype, out, centred=False)


def _normalise(
    context: Context,
    x: Tensor,
    gain: Tensor | None,
    bias: Tensor | None,
    epsilon: float,
    dtype: Format | None,
    out: Tensor | None,
    centred: bool,
) -> Tensor:
    out = context.result(shape_of(x), float_format(x), dtype, out)
    length, last = shape_of(x)[-1], len(x.shape) - 1
    affine = [each for each in (gain, bias) if each is not None]
    for each in affine:
        if shape_of(each) != (length,):
            raise ProgramError(f"{each.name} has shape {each.shape}, not ({length},).")
    if not length:
        return out

    def scaled(deviation: Value, squares: Value, *terms: Value) -> Value:
        normed = deviation * (squares / length + epsilon).rsqrt()
        normed = normed if gain is None else normed * terms[0]
        return normed if bias is None else normed + terms[-1]

    def program(value: Value, *terms: Value) -> Value:
        value = value - value.mean() if centred else value
        return scaled(value, (value**2).sum(), *terms)

    if length <= most_at_once(context, [x, *affine], out, -1):
        map_blocks(context.space, program, [x, *affine], [out], whole=-1)
    elif centred:
        mean = _statistic(context, Value.sum, [x], last, after=lambda total: total / length)
        squares = _statistic(context, Value.sum, [x, mean], last, lambda v, m: (v - m) ** 2)
        inputs = [x, mean, squares, *affine]
        map_blocks(context.space, lambda v, m, *rest: scaled(v - m, *rest), inputs, [out])
    else:
        squares = _statistic(context, Value.sum, [x], last, lambda value: value**2)
        map_blocks(context.space, scaled, [x, squares, *affine], [out])
    return out


def _statistic(
    context: Context,
    fold: Fold,
    inputs: list[Tensor],
    axis: int,
    before: Callable[..., Value] = unchanged,
    after: Callable[[Value], Value] = unchanged,
) -> Tensor:
    shape = shape_of(inputs[0])
    result = context.scratch((*shape[:axis], 1, *shape[axis + 1 :]), fp32)
    fold_along(context, fold, inputs, result, axis, before, after)
    return result
