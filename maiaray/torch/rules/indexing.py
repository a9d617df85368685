"""Operators that pick elements by position, or write into a part of a tensor."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from maiaray.errors import ProgramError
from maiaray.lang import Value, int32, uint8
from maiaray.torch.graph import aten
from maiaray.torch.placed import (
    Operand,
    Placed,
    expanded,
    format_of,
    order_of,
    permuted,
    shape_of,
    split_of,
)
from maiaray.torch.rules.table import Call, rule
from maiaray.torch.rules.views import joined, reshaped, sliced


@rule(aten.embedding.default)
def _embedding(call: Call, table: Operand, indices: Operand, *_: Any) -> Operand:
    rows = call.ops.gather(call.builder.fetch(table), call.builder.fetch(indices))
    return reshaped(call.builder, Placed.of(rows, (*shape_of(indices), call.shape[-1])), call.shape)


@rule(aten.index.Tensor, aten._unsafe_index.Tensor)
def _index(
    call: Call, x: Operand, indices: Sequence["Operand | None"], from_end: bool = True
) -> Operand:
    table, positions, _ = _as_rows(call, x, indices, from_end)
    rows = call.ops.gather(call.builder.fetch(table), call.builder.fetch(positions))
    picked = Placed.of(rows, (*positions.shape, *table.shape[1:]))
    turn = _turn(indices, len(call.shape), len(table.shape) - 1)
    picked = reshaped(call.builder, picked, [call.shape[axis] for axis in turn])
    return permuted(picked, _inverse(turn))


@rule(aten.index_put.default)
def _index_put(
    call: Call,
    x: Operand,
    indices: Sequence["Operand | None"],
    new: Operand,
    accumulate: bool,
    from_end: bool = True,
) -> Operand:
    if accumulate:
        raise ProgramError("it cannot accumulate.")
    builder = call.builder
    table, positions, order = _as_rows(call, x, indices, from_end)
    like = [
        None if i is None else torch.empty(i.shape, dtype=torch.long, device="meta")
        for i in indices
    ]
    picked = shape_of(aten.index(torch.empty(x.shape, device="meta"), like))
    new = permuted(expanded(new, picked), _turn(indices, len(picked), len(table.shape) - 1))
    new = reshaped(builder, new, (*positions.shape, *table.shape[1:]))
    result = call.ops.scatter(*map(builder.fetch, (table, positions, new)))
    turned = reshaped(builder, Placed.of(result, table.shape), [x.shape[axis] for axis in order])
    return permuted(turned, _inverse(order))


@rule(aten.index_select.default)
def _index_select(call: Call, x: Operand, axis: int, index: Operand) -> Operand:
    return _index(call, x, [*[None] * (axis % len(call.shape)), index], from_end=False)


@rule(aten.index_copy.default)
def _index_copy(call: Call, x: Operand, axis: int, index: Operand, new: Operand) -> Operand:
    indices = [*[None] * (axis % len(call.shape)), reshaped(call.builder, index, shape_of(index))]
    return _index_put(call, x, indices, new, accumulate=False, from_end=False)


@rule(aten.gather.default)
def _gather(call: Call, x: Operand, axis: int, index: Operand, **_: Any) -> Operand:
    rank = len(call.shape)
    indices = [torch.arange(n).reshape(-1, *[1] * (rank - 1 - a)) for a, n in enumerate(call.shape)]
    indices[axis] = index
    return _index(call, x, indices, from_end=False)


@rule(aten.copy.default)
def _copy(call: Call, old: Operand, new: Operand, *_: Any) -> Operand:
    if not isinstance(new, Placed):
        new = new.to(call.example.dtype)
        new = Placed.of(call.builder.fetch(new), shape_of(new))
    if new.tensor.dtype is not call.dtype:
        new = call.builder.map(lambda same: same, [new], call.example.dtype)
    return expanded(new, call.shape)


@rule(aten.slice_scatter.default)
def _slice_scatter(call: Call, x: Operand, new: Operand, axis: int, *span: int | None) -> Operand:
    builder, axis = call.builder, axis % len(call.shape)
    order, split = order_of(x, new), split_of(x, new, whole=[axis])
    result = call.ops.copy(builder.fetch(x, order, split))
    if math.prod(new.shape):
        where = (*[slice(None)] * order.index(axis), slice(*slice(*span).indices(x.shape[axis])))
        call.ops.copy(builder.fetch(new, order, split), out=result[where])
    return Placed.of(result, call.shape, order, split)


@rule(aten.select_scatter.default)
def _select_scatter(call: Call, x: Operand, new: Operand, axis: int, index: int) -> Operand:
    shape = list(call.shape)
    shape[axis] = 1
    new = reshaped(call.builder, new, shape)
    return _slice_scatter(call, x, new, axis, index, index + 1 or None)


@rule(aten.constant_pad_nd.default)
def _pad(call: Call, x: Placed, widths: Sequence[int], value: float) -> Operand:
    for n, (before, after) in enumerate(zip(widths[::2], widths[1::2], strict=True)):
        axis = len(x.shape) - 1 - n
        if min(before, after) < 0:
            x = sliced(call.builder, x, axis, slice(max(-before, 0), min(after, 0) or None))
        filling = torch.full((), value, dtype=call.example.dtype)
        first, last = (
            filling.expand(*x.shape[:axis], max(width, 0), *x.shape[axis + 1 :])
            for width in (before, after)
        )
        x = joined(call, [first, x, last], axis)
    return x


def _as_rows(
    call: Call, x: Operand, indices: Sequence["Operand | None"], from_end: bool
) -> tuple[Operand, Placed, list[int]]:
    """`x` with its indexed axes joined into a first one, positions along that, and their order.

    Only some of PyTorch's operators count a negative index `from_end`.
    """
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    for index in given.values():
        if (index.tensor.dtype if isinstance(index, Placed) else format_of(index.dtype)) is uint8:
            raise ProgramError("it cannot index with a mask. Use torch.where.")
    lengths = [x.shape[axis] for axis in given]
    others = [axis for axis in range(len(x.shape)) if axis not in given]
    shape = (math.prod(lengths), *(x.shape[axis] for axis in others))
    table = reshaped(call.builder, permuted(x, [*given, *others]), shape)

    def position(*each: Value) -> Value:
        """-1 if any is outside its axis, which the move then reports."""
        total: Any = 0
        inside: Any = 1
        for index, length in zip(each, lengths, strict=True):
            total = total * length + (index < 0).choose(index + length, index)
            inside = inside * (index >= -length * from_end) * (index < length)
        return inside.choose(total, -1)  # type: ignore[no-any-return]

    positions = call.builder.map(position, [*given.values()], torch.int32, int32)
    return table, positions, [*given, *others]


def _turn(indices: Sequence[object], rank: int, others: int) -> list[int]:
    """The axes of `x[indices]`, with those that come from the indices first."""
    given = [axis for axis, index in enumerate(indices) if index is not None]
    first = given[0] if given[-1] - given[0] < len(given) else 0
    picked = range(first, first + rank - others)
    return [*picked, *(axis for axis in range(rank) if axis not in picked)]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
