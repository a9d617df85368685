"""Convolution and pooling. Images stay with their channels last from one to the next."""

from collections.abc import Callable, Sequence
from typing import Any

from maiaray.errors import ProgramError
from maiaray.lang import Tensor
from maiaray.torch.graph import aten
from maiaray.torch.placed import Operand, Placed, expanded
from maiaray.torch.rules.table import Call, rule
from maiaray.torch.rules.views import reshaped

CONVOLUTIONS = (aten.convolution.default,)

_CHANNELS_LAST = (0, 2, 3, 1)


@rule(*CONVOLUTIONS)
def _convolution(
    call: Call,
    images: Operand,
    filters: Operand,
    bias: "Operand | None",
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _: Sequence[int],
    groups: int,
) -> Operand:
    builder, is_line = call.builder, len(call.shape) == 3
    if transposed or len(call.shape) > 4:
        raise ProgramError("it cannot be transposed, or in three dimensions.")
    if is_line:
        images, filters = (
            reshaped(builder, x, (*x.shape[:2], 1, x.shape[2])) for x in (images, filters)
        )
        stride, padding, dilation = (1, *stride), (0, *padding), (1, *dilation)
    result = call.ops.conv2d(
        builder.fetch(images, _CHANNELS_LAST),
        builder.fetch(filters, _CHANNELS_LAST),
        None if bias is None else builder.fetch(bias),
        stride=_pair(stride),
        padding=_pair(padding),
        dilation=_pair(dilation),
        groups=groups,
        activation=call.activation,
        dtype=call.dtype,
    )
    shape = (*call.shape[:2], 1, call.shape[2]) if is_line else call.shape
    return reshaped(builder, Placed.of(result, shape, _CHANNELS_LAST), call.shape)


@rule(aten.max_pool2d.default)
def _max_pool(call: Call, images: Operand, *window: Any) -> Operand:
    size, stride, padding, dilation, _ = window
    return _pool(call, call.ops.max_pool2d, images, size, stride, padding, dilation=_pair(dilation))


@rule(aten.avg_pool2d.default)
def _avg_pool(call: Call, images: Operand, *window: Any) -> Operand:
    size, stride, padding, _, count_padding, divisor = window
    if divisor is not None or call.dtype.is_integer:
        raise ProgramError("it takes no divisor_override, and no integers.")
    options = {"count_padding": count_padding}
    return _pool(call, call.ops.avg_pool2d, images, size, stride, padding, **options)


def _pool(
    call: Call,
    pool: Callable[..., Tensor],
    images: Operand,
    size: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    **options: Any,
) -> Operand:
    result = pool(
        call.builder.fetch(expanded(images, (1, *images.shape)[-4:]), _CHANNELS_LAST),
        _pair(size),
        stride=_pair(stride or size),
        padding=_pair(padding),
        dtype=call.dtype,
        **options,
    )
    if result.shape[1:3] != call.shape[-2:]:
        raise ProgramError("it takes no ceil_mode that adds a window.")
    return reshaped(
        call.builder, Placed.of(result, (1, *call.shape)[-4:], _CHANNELS_LAST), call.shape
    )


def _pair(given: int | Sequence[int]) -> tuple[int, int]:
    return (given, given) if isinstance(given, int) else (given[0], given[-1])
