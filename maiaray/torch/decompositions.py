"""Operators that are written in terms of others, by PyTorch's own table or here."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch._decomp import get_decompositions

from maiaray.torch.graph import aten
from maiaray.torch.rules.table import has_rule

_BEYOND_CORE = [
    *(aten.hardtanh, aten.leaky_relu, aten.elu),
    *(aten.upsample_nearest2d, aten.upsample_bilinear2d, aten.upsample_bicubic2d),
    *(aten.reflection_pad1d, aten.reflection_pad2d, aten.replication_pad2d),
]
"""PyTorch can decompose these, but does not by default."""


def decompositions() -> dict[Any, Any]:
    table = torch.export.default_decompositions().materialize()
    table |= get_decompositions(_BEYOND_CORE) | {
        aten.var.correction: lambda *args, **kwargs: _variance_and_mean(*args, **kwargs)[0],
        aten.var_mean.correction: _variance_and_mean,
        aten._native_batch_norm_legit_no_training.default: _batch_norm,
        aten.group_norm.default: _group_norm,
        aten.linalg_vector_norm.default: _vector_norm,
        aten._adaptive_avg_pool2d.default: _adaptive_mean,
        aten.repeat.default: _repeat,
        aten.flip.default: _flip,
    }
    for packet in (aten.upsample_bilinear2d, aten.upsample_bicubic2d):
        for each in table.keys() & {packet.default, packet.vec}:
            table[each] = partial(_of_floats, table[each])
    return {operator: function for operator, function in table.items() if not has_rule(operator)}


def _of_floats(function: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """PyTorch resizes bytes in fixed point, which its decomposition does not match."""
    return function(x, *args, **kwargs) if x.is_floating_point() else NotImplemented


def _variance_and_mean(
    x: torch.Tensor, dim: Any = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    dim, wide = dim or list(range(x.dim())), x.float()
    mean = wide.mean(dim, keepdim=True)
    squares = ((wide - mean) ** 2).sum(dim, keepdim=keepdim)
    count = x.numel() // squares.numel() - (1 if correction is None else correction)
    return (squares / max(count, 0)).to(x.dtype), mean.reshape(squares.shape).to(x.dtype)


def _batch_norm(
    x: torch.Tensor, gain: Any, bias: Any, mean: Any, variance: Any, _: float, eps: float
) -> tuple[torch.Tensor, ...]:
    """One multiply and one add, once the rest has been folded."""
    scale = (variance.float() + eps).rsqrt() * (1 if gain is None else gain)
    shift = (0 if bias is None else bias) - mean * scale
    by_channel = (-1, *[1] * (x.dim() - 2))
    normed = x * scale.reshape(by_channel) + shift.reshape(by_channel)
    return normed.to(x.dtype), mean.new_empty(0), mean.new_empty(0)


def _group_norm(
    x: torch.Tensor, groups: int, gain: Any = None, bias: Any = None, eps: float = 1e-5, *_: bool
) -> torch.Tensor:
    rows = x.reshape(len(x), groups, -1)
    normed = torch.layer_norm(rows, rows.shape[-1:], eps=eps).reshape(x.shape)
    by_channel = (-1, *[1] * (x.dim() - 2))
    normed = normed if gain is None else normed * gain.reshape(by_channel)
    return normed if bias is None else normed + bias.reshape(by_channel)


def _vector_norm(
    x: torch.Tensor, order: float = 2, dim: Any = None, keepdim: bool = False, *, dtype: Any = None
) -> Any:
    dim, size = dim or list(range(x.dim())), x.float().abs()
    if order == math.inf:
        return size.amax(dim, keepdim).to(dtype or x.dtype)
    if order <= 0:
        return NotImplemented
    return ((size**order).sum(dim, keepdim) ** (1 / order)).to(dtype or x.dtype)


def _adaptive_mean(x: torch.Tensor, size: Sequence[int]) -> torch.Tensor:
    if x.shape[-2] % size[0] == x.shape[-1] % size[1] == 0:
        return torch.nn.functional.avg_pool2d(x, (x.shape[-2] // size[0], x.shape[-1] // size[1]))
    for axis, count in zip((-2, -1), size, strict=True):
        length = x.shape[axis]
        spans = [(n * length // count, math.ceil((n + 1) * length / count)) for n in range(count)]
        x = torch.cat([x.narrow(axis, a, b - a).mean(axis, keepdim=True) for a, b in spans], axis)
    return x


def _repeat(x: torch.Tensor, times: Sequence[int]) -> torch.Tensor:
    pairs = list(zip(times, [1] * (len(times) - x.dim()) + list(x.shape), strict=True))
    spaced = x.reshape([each for _, length in pairs for each in (1, length)])
    return spaced.expand([n for pair in pairs for n in pair]).reshape([a * b for a, b in pairs])


def _flip(x: torch.Tensor, dims: Sequence[int]) -> torch.Tensor:
    for dim in dims:
        x = x.index_select(dim, torch.arange(x.shape[dim] - 1, -1, -1, device=x.device))
    return x.clone()
