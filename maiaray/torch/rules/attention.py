"""Scaled dot-product attention."""

import math
from typing import Any

import torch

from maiaray.errors import ProgramError
from maiaray.lang import Tensor, Value, fp32
from maiaray.torch.graph import aten
from maiaray.torch.placed import Operand, Placed, expanded, split_of
from maiaray.torch.rules.table import Call, rule
from maiaray.torch.rules.views import reshaped

_HEADS, _BY_TOKEN = 1, (0, 2, 1, 3)
_LOWEST = float(torch.finfo(torch.float32).min)


@rule(aten.scaled_dot_product_attention.default)
def _attention(
    call: Call,
    queries: Operand,
    keys: Operand,
    values: Operand,
    mask: "Operand | None",
    dropout: float,
    causal: bool,
    *,
    scale: float | None,
    **_: Any,
) -> Operand:
    if dropout or len(call.shape) > 4:
        raise ProgramError("it takes no dropout, and at most four axes.")
    if causal and mask is not None:
        raise ProgramError("it takes a mask or is_causal, but not both.")
    builder, shape = call.builder, (1, 1, *call.shape)[-4:]
    batch, heads, tokens, width = shape
    queries = expanded(queries, (*shape[:3], queries.shape[-1]))
    kv_heads = max((1, *each.shape)[-3] for each in (keys, values))
    keys, values = (expanded(x, (batch, kv_heads, *x.shape[-2:])) for x in (keys, values))
    length = keys.shape[2]
    if causal and tokens != length:
        # PyTorch lines the first query up with the first key; the operator, the last with the last.
        mask, causal = torch.ones(tokens, length, dtype=torch.bool).tril(), False
    if isinstance(mask, torch.Tensor) and not mask.is_meta:
        mask, causal = _recognised(mask, tokens, length)
    by_head = split_of(queries, keys, values) == _HEADS and kv_heads % builder.chips == 0
    split = _HEADS if by_head else None
    operands = [builder.fetch(each, split=split) for each in (queries, keys, values)]
    added = None
    if mask is not None:
        added = builder.fetch(expanded(mask, (*shape[:3], length)), split=split, stretches=True)
    # Token by token is how the next layer wants it.
    out = call.ops.empty(builder.local((batch, tokens, heads, width), split and 2), call.dtype)
    result = Placed.of(out, shape, _BY_TOKEN, split)
    options: dict[str, Any] = {"scale": scale, "out": out.permute(*_BY_TOKEN)}
    if added is None:
        call.ops.attention(*operands, causal=causal, **options)
        return reshaped(builder, result, call.shape)
    added, sees_any = _additive(call, added)
    call.ops.attention(*operands, mask=added, **options)
    seeing = Placed.of(sees_any, (*shape[:3], 1), split=split)
    result = builder.map(_unless_blind, [result, seeing], call.example.dtype)
    return reshaped(builder, result, call.shape)


def _recognised(mask: torch.Tensor, tokens: int, length: int) -> tuple[torch.Tensor | None, bool]:
    """A constant mask that hides nothing, or only the future, needs no scores in HBM."""
    if mask.dtype == torch.bool:
        seen, hidden = mask, ~mask
    else:
        seen, hidden = mask == 0, mask <= torch.finfo(mask.dtype).min
    if seen.all():
        return None, False
    past = torch.ones(tokens, length, dtype=torch.bool).tril(length - tokens)
    causal = tokens <= length and torch.where(past, seen, hidden).all()
    return (None, True) if causal else (mask, False)


def _additive(call: Call, mask: Tensor) -> tuple[Tensor, Tensor]:
    """A mask to add that leaves no row all -inf, and for each query whether it sees any key."""
    ops, most = call.ops, call.ops.max(mask, -1, keepdims=True)
    if mask.dtype.is_integer:
        return ops.map(lambda seen: seen.choose(0, _LOWEST), mask, dtype=fp32), most
    added = ops.map(lambda each, top: (top == -math.inf).choose(0, each), mask, most, dtype=fp32)
    return added, ops.map(lambda top: top != -math.inf, most)


def _unless_blind(result: Value, sees_any: Value) -> Value:
    """PyTorch gives zeros for a query that sees no key, such as padding on the left."""
    return sees_any.choose(result, 0)
