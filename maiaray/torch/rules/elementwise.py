"""A vector program over operands that broadcast, in whatever order and parts they lie."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from maiaray.lang import Format
from maiaray.torch.builder import Builder
from maiaray.torch.formats import format_of
from maiaray.torch.placed import Operand, Placed, order_of, shape_of, split_of
from maiaray.torch.rules.views import expanded


def map_elements(
    builder: Builder,
    function: Callable[..., Any],
    operands: Sequence[Operand],
    dtype: torch.dtype,
    precision: Format | None = None,
) -> Placed:
    shape = tuple(torch.broadcast_shapes(*map(shape_of, operands)))
    operands = [expanded(each, shape) for each in operands]
    order, split = order_of(*operands), split_of(*operands)
    tensors = [builder.fetch(each, order, split, stretches=True) for each in operands]
    result = builder.ops.map(function, *tensors, dtype=format_of(dtype), precision=precision)
    return Placed.of(result, shape, order, split)
