"""Matrix products, and linear layers that a plan splits."""

from typing import Any

import torch

from maiaray.errors import InputError
from maiaray.lang import fp32
from maiaray.torch.graph import aten
from maiaray.torch.placed import Operand, Placed, expanded, permuted, shape_of, split_of
from maiaray.torch.rules.table import Call, rule
from maiaray.torch.rules.views import reshaped

LINEAR_LAYERS = {aten.linear.default: 1, aten.addmm.default: 2}
"""And which argument holds the weights."""
_MULTIPLIES = (aten.matmul.default, aten.mm.default, aten.bmm.default)
PRODUCTS = (*LINEAR_LAYERS, *_MULTIPLIES)


@rule(aten.linear.default)
def _linear(call: Call, x: Operand, weights: Operand, bias: "Operand | None") -> Operand:
    weights = reshaped(call.builder, weights, (1, *weights.shape)[-2:])
    return _layer(call, x, permuted(weights, (1, 0)), bias)


@rule(aten.addmm.default)
def _addmm(
    call: Call, bias: Operand, x: Operand, right: Operand, *, beta: float, alpha: float
) -> Operand:
    return _layer(call, x, right, bias if beta else None, alpha, beta)


@rule(*_MULTIPLIES)
def _matmul(call: Call, left: Operand, right: Operand) -> Operand:
    builder = call.builder
    if len(right.shape) == 1:
        right = reshaped(builder, right, (*right.shape, 1))
    batch = tuple(torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]))
    left, right = (expanded(x, (*batch, *(1, *x.shape)[-2:])) for x in (left, right))
    if left.shape[-1] == 1:
        # Rotary angles are such a product, and the tensor unit would round the positions to BF16.
        outer = builder.map(lambda a, b: a * b, [left, right], call.example.dtype)
        return reshaped(builder, outer, call.shape)
    split = split_of(left, right)
    split = split if split is not None and split < len(batch) else None
    order, transposed = _as_it_lies(right)
    tensors = [
        builder.fetch(x, own, split, stretches=_repeats_only_batches(x))
        for x, own in ((left, None), (right, order))
    ]
    product = call.ops.matmul(*tensors, transposed=transposed, dtype=call.dtype)
    shape = (*batch, left.shape[-2], right.shape[-1])
    return reshaped(builder, Placed.of(product, shape, split=split), call.shape)


def _layer(
    call: Call,
    x: Operand,
    right: Operand,
    bias: "Operand | None",
    alpha: float = 1,
    beta: float = 1,
) -> Operand:
    """`activation(alpha * x @ right + beta * bias)`."""
    builder, style = call.builder, call.style
    shape = (*shape_of(x)[:-1], right.shape[1])
    rowwise = style == "rowwise"
    last, cut = len(shape) - 1, None if style is None else 0 if rowwise else 1
    if cut is not None and right.shape[cut] % builder.chips:
        raise InputError(
            f"{call.origin}: its {right.shape[cut]} {'inputs' if rowwise else 'outputs'} do not "
            f"divide among {builder.chips} chips. Leave it out of the plan."
        )
    plain = alpha == beta == 1 and (bias is None or tuple(bias.shape) == shape[-1:])
    plain &= not (rowwise and isinstance(bias, Placed))
    added = None
    if plain and bias is not None and rowwise:
        added = builder.host.constant([bias, *[torch.zeros_like(bias)] * (builder.chips - 1)])
    elif plain and bias is not None:
        added = builder.fetch(bias, split=None if cut is None else 0)
    order, transposed = _as_it_lies(right)
    multiply = call.ops.linear if transposed else call.ops.matmul
    product = multiply(
        builder.fetch(x, split=last if rowwise else None),
        builder.fetch(right, order, cut),
        added,
        activation=call.activation if plain else None,
        dtype=call.dtype if plain else fp32,
    )
    product = builder.summed(product) if rowwise else product
    result = Placed.of(product, shape, split=last if cut == 1 else None)
    if not plain:
        terms = [result] if bias is None else [result, bias]

        def finish(product: Any, *bias: Any) -> Any:
            total = sum((each * beta for each in bias), product * alpha)
            return call.activation(total) if call.activation else total

        result = builder.map(finish, terms, call.example.dtype)
    result = builder.whole(result) if style == "colwise_gather_output" else result
    return reshaped(builder, result, call.shape)


def _as_it_lies(right: Operand) -> tuple[list[int], bool]:
    """An order of its axes that needs no move, and whether that swaps the last two."""
    *batch, rows, columns = range(len(right.shape))
    if isinstance(right, Placed):
        transposed = right.axes[-1:] == (rows,)
    else:
        transposed = right.stride(rows) == 1
    return [*batch, *((columns, rows) if transposed else (rows, columns))], transposed


def _repeats_only_batches(x: Operand) -> bool:
    """A multiply stretches those, but not rows or columns."""
    rank = len(x.shape)
    return all(
        x.shape[axis] == 1 or (axis in x.axes if isinstance(x, Placed) else x.stride(axis))
        for axis in (rank - 2, rank - 1)
    )
