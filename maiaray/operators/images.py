"""Convolution and pooling of (batch, rows, columns, channels) images."""

from collections.abc import Sequence

from maiaray.errors import ProgramError
from maiaray.kernels.broadcast import copy_blocks
from maiaray.kernels.multiply import Activation
from maiaray.kernels.sliding import Slide, Slides, convolve, convolve_depthwise, max_pool, mean_pool
from maiaray.kernels.workspace import nth
from maiaray.lang import Format, Tensor, fp32
from maiaray.operators.context import Context, common_format, float_format, shape_of
from maiaray.operators.layout import permute
from maiaray.operators.products import Compute, compute_formats, finishing_options, linear

Pair = int | Sequence[int]


def conv2d(
    context: Context,
    images: Tensor,
    filters: Tensor,
    bias: Tensor | None = None,
    *,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
    groups: int = 1,
    activation: Activation | None = None,
    compute: Compute = None,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Correlate with (outputs, rows, columns, channels / groups) filters, padding with zeros."""
    if len(shape_of(filters)) != 4:
        raise ProgramError(f"filters are (outputs, rows, columns, channels), not {filters.shape}.")
    outputs, *taps, depth = shape_of(filters)
    slides, pixels = _slides(images, taps, stride, padding, dilation)
    channels = shape_of(images)[3]
    if not (isinstance(groups, int) and depth * groups == channels > 0 and outputs % groups == 0):
        raise ProgramError(
            f"{outputs} filters of {depth} channels do not suit images of {channels} channels "
            f"in {groups} groups."
        )
    out = context.result((*pixels, outputs), float_format(images, filters), dtype, out)
    formats = compute_formats(compute, images, filters)
    bias = finishing_options(context, bias, activation, outputs)["bias"]
    if groups == 1 and all(slide.taps == slide.stride == 1 for slide in slides):
        weights = filters[:, 0, 0]
        linear(context, images, weights, bias, activation=activation, compute=formats, out=out)
    elif 1 < groups == channels == outputs and compute is None:
        by_tap = context.scratch((*taps, channels, 1), fp32)
        permute(context, filters, 1, 2, 0, 3, out=by_tap)
        by_tap = by_tap.reshape(*taps, channels)
        convolve_depthwise(context.space, images, by_tap, out, slides, bias, activation)
    else:
        each, target = outputs // groups, out
        # A slice cannot cut through a format's groups.
        if groups > 1 and depth % images.dtype.group:
            images = context.copied(images, fp32)
            formats = compute_formats(compute, images, filters)
        if groups > 1 and each % out.dtype.group:
            target = context.scratch(shape_of(out), fp32)
        for group in context.kernel.loop(groups):
            read, made = (nth(group, n) for n in (depth, each))
            operands = images[..., read], filters[made], target[..., made]
            our_bias = None if bias is None else bias[made]
            convolve(context.space, *operands, slides, formats, our_bias, activation)
        if target is not out:
            copy_blocks(context.space, target, out)
    return out


def max_pool2d(
    context: Context,
    images: Tensor,
    size: Pair,
    *,
    stride: Pair | None = None,
    padding: Pair = 0,
    dilation: Pair = 1,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The largest pixel of each window. The stride is `size` unless given."""
    slides, pixels = _slides(images, size, size if stride is None else stride, padding, dilation)
    out = context.result((*pixels, shape_of(images)[3]), common_format(images), dtype, out)
    max_pool(context.space, images, out, slides)
    return out


def avg_pool2d(
    context: Context,
    images: Tensor,
    size: Pair,
    *,
    stride: Pair | None = None,
    padding: Pair = 0,
    count_padding: bool = True,
    dtype: Format | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """The mean of each window. With `count_padding`, the padding's zeros count as pixels."""
    slides, pixels = _slides(images, size, size if stride is None else stride, padding, 1)
    out = context.result((*pixels, shape_of(images)[3]), float_format(images), dtype, out)
    mean_pool(
        context.space, images, out, slides, count_padding or not any(s.padding for s in slides)
    )
    return out


def _slides(
    images: Tensor, taps: Pair, stride: Pair, padding: Pair, dilation: Pair
) -> tuple[Slides, tuple[int, ...]]:
    """How the window moves, and the result's batch, rows and columns."""
    shape = shape_of(images)
    if len(shape) != 4 or not all(shape[1:3]):
        raise ProgramError(f"images are (batch, rows, columns, channels), not {shape}.")
    down, across = map(
        Slide,
        _pair("window", taps, 1),
        _pair("stride", stride, 1),
        _pair("padding", padding, 0),
        _pair("dilation", dilation, 1),
    )
    pixels = [shape[0]]
    for slide, length in zip((down, across), shape[1:3], strict=True):
        if not slide.padding < slide.extent <= length + 2 * slide.padding:
            raise ProgramError(
                f"a window of {slide.extent} must be longer than its padding of {slide.padding}, "
                f"and fit the {length} pixels with it."
            )
        pixels.append((length + 2 * slide.padding - slide.extent) // slide.stride + 1)
    return (down, across), tuple(pixels)


def _pair(name: str, given: Pair, least: int) -> Sequence[int]:
    pair = given if isinstance(given, Sequence) else (given, given)
    if len(pair) != 2 or not all(isinstance(each, int) and each >= least for each in pair):
        raise ProgramError(f"the {name} is one or two whole numbers from {least}, not {given!r}.")
    return pair
