"""Operators along axes: reductions, softmax, norms, top-k and running sums."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from maiaray.lang import Tensor
from maiaray.torch.graph import aten
from maiaray.torch.placed import Operand, Placed, Shape, order_of, shape_of, split_of
from maiaray.torch.rules.table import Call, rule
from maiaray.torch.rules.views import reshaped

Axes = int | Sequence[int] | None
SUMS = (aten.sum.dim_IntList, aten.sum.default, aten.cumsum.default)


def _reduce(name: str, call: Call, x: Operand, dim: Axes = None, *_: Any, **__: Any) -> Operand:
    shape = shape_of(x)
    given = [dim] if isinstance(dim, int) else dim or range(len(shape))
    axes = {axis % len(shape) for axis in given}
    order, split = order_of(x), split_of(x, whole=axes)
    tensor = call.builder.fetch(x, order, split)
    along = [order.index(axis) for axis in axes]
    result = getattr(call.ops, name)(tensor, along, keepdims=True, dtype=call.dtype)
    kept = [1 if axis in axes else length for axis, length in enumerate(shape)]
    return reshaped(call.builder, Placed.of(result, kept, order, split), call.shape)


rule(aten.sum.dim_IntList, aten.sum.default)(partial(_reduce, "sum"))
rule(aten.mean.dim, aten.mean.default)(partial(_reduce, "mean"))
rule(aten.amax.default, aten.max.default)(partial(_reduce, "max"))
rule(aten.amin.default, aten.min.default)(partial(_reduce, "min"))


@rule(aten.any.default, aten.any.dim, aten.any.dims)
def _any(call: Call, x: Operand, *where: Any) -> Operand:
    truths = call.builder.map(lambda v: v != 0, [x], torch.bool)
    # Unlike a sum, it takes an empty list of axes to mean none.
    return truths if where[:1] == ([],) else _reduce("max", call, truths, *where)


@rule(aten._softmax.default)
def _softmax(call: Call, x: Operand, axis: int, _: bool, log: bool = False) -> Operand:
    axis %= len(call.shape)
    order, split = order_of(x), split_of(x, whole=[axis])
    tensor = call.builder.fetch(x, order, split)
    result = call.ops.softmax(tensor, order.index(axis), log=log, dtype=call.dtype)
    return Placed.of(result, call.shape, order, split)


rule(aten._log_softmax.default)(partial(_softmax, log=True))


@rule(aten.layer_norm.default)
def _layer_norm(call: Call, x: Operand, over: Shape, gain: Any, bias: Any, *rest: Any) -> Operand:
    return _norm(call, partial(call.ops.layer_norm, epsilon=rest[0]), x, over, gain, bias)


@rule(aten.rms_norm.default)
def _rms_norm(call: Call, x: Operand, over: Shape, gain: Any, epsilon: float | None) -> Operand:
    epsilon = torch.finfo(torch.float32).eps if epsilon is None else epsilon
    return _norm(call, partial(call.ops.rms_norm, epsilon=epsilon), x, over, gain)


def _norm(call: Call, norm: Callable[..., Tensor], x: Operand, over: Shape, *terms: Any) -> Operand:
    builder, length = call.builder, math.prod(over)
    rows = reshaped(builder, x, (*x.shape[: -len(over)], length))
    tensor, order, split = _along(call, rows, -1)
    flat = [None if t is None else builder.fetch(reshaped(builder, t, [length])) for t in terms]
    result = norm(tensor, *flat, dtype=call.dtype)
    return reshaped(builder, Placed.of(result, rows.shape, order, split), call.shape)


@rule(aten.cumsum.default)
def _cumsum(call: Call, x: Operand, axis: int, **_: Any) -> Operand:
    tensor, order, split = _along(call, x, axis)
    result = call.ops.map_rows(lambda row: row.cumsum(), tensor, dtype=call.dtype)
    return Placed.of(result, call.shape, order, split)


@rule(aten.topk.default)
def _top_k(call: Call, x: Operand, k: int, axis: int, largest: bool, *_: Any) -> list[Operand]:
    tensor, order, split = _along(call, x, axis)
    dtype = tensor.dtype

    def negated(each: Tensor) -> Tensor:
        # The least integer has no negative.
        turn = operator.invert if dtype.is_integer else operator.neg
        return each if largest else call.ops.map(turn, each)

    best, positions = call.ops.top_k(negated(tensor), k)
    best = negated(best)
    best = best if best.dtype is dtype else call.ops.cast(best, dtype)
    shape = list(shape_of(x))
    shape[axis] = k
    results = (Placed.of(each, shape, order, split) for each in (best, positions))
    return [reshaped(call.builder, each, call.shape) for each in results]


def _position(largest: bool, call: Call, x: Operand, axis: int | None, _: bool) -> Operand:
    x = reshaped(call.builder, x, [math.prod(x.shape)]) if axis is None else x
    return _top_k(call, x, 1, axis or 0, largest)[1]


rule(aten.max.dim)(lambda call, x, axis, _: _top_k(call, x, 1, axis, largest=True))
rule(aten.min.dim)(lambda call, x, axis, _: _top_k(call, x, 1, axis, largest=False))
rule(aten.argmax.default)(partial(_position, True))
rule(aten.argmin.default)(partial(_position, False))


def _along(call: Call, x: Operand, axis: int) -> tuple[Tensor, list[int], int | None]:
    """`x` with that axis last and whole; the order of its axes; and which of them is split."""
    axis %= len(shape_of(x))
    order = [*(each for each in order_of(x) if each != axis), axis]
    split = split_of(x, whole=[axis])
    return call.builder.fetch(x, order, split), order, split
