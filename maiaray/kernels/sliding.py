"""Windows that slide over (batch, rows, columns, channels) images: convolution and pooling."""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

from maiaray.kernels.batched import finish, tensor_cycles, unit_depth
from maiaray.kernels.blocks import TileBlock, stream_blocks
from maiaray.kernels.broadcast import lengths_of
from maiaray.kernels.grid import Grid, GridTensor, Reach, Sizes
from maiaray.kernels.multiply import Activation
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Format, Int, Tensor, Value, ceil_div, fp32, int32, maximum, minimum, uint32

_IMAGES, _ROWS, _COLUMNS, _OUTPUTS, _CHANNELS = map(Reach, range(5))
_PIXELS = (_IMAGES, _ROWS, _COLUMNS, _OUTPUTS)


class Slide(NamedTuple):
    """How a window moves along one axis. Its padding is less than its extent."""

    taps: int
    stride: int
    padding: int
    dilation: int

    @property
    def extent(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def reach(self, along: Reach) -> Reach:
        return Reach(along.axis, self.extent, self.stride, self.padding)

    def overhang(self, first: Int) -> Int:
        """How much padding the window at `first` covers, before the image begins."""
        return maximum(self.padding - first * self.stride, 0)


Slides = tuple[Slide, Slide]


def convolve(
    space: Workspace,
    images: Tensor,
    filters: Tensor,
    out: Tensor,
    slides: Slides,
    formats: tuple[Format, Format],
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> None:
    """`filters` is (outputs, rows, columns, channels)."""
    kernel, (down, across) = space.kernel, slides

    def work(block: TileBlock) -> None:
        (held, held_filters, *held_bias), (sums,) = block.inputs, block.outputs
        for image in kernel.loop(sums.shape[0]):
            kernel.tile.tensor.convolve(
                held[image],
                held_filters,
                sums[image],
                stride=(down.stride, across.stride),
                dilation=(down.dilation, across.dilation),
                padding=(down.overhang(block.starts[1]), across.overhang(block.starts[2])),
                accumulate=1 - block.is_first,
            )
        finish(space, block, held_bias, activation)

    def cycles(block: Sizes) -> float:
        count, rows, columns, outputs, channels = block
        taps = down.taps * across.taps
        return count * tensor_cycles(space, formats, rows * columns, outputs, channels, taps)

    reaches = [_IMAGES, down.reach(_ROWS), across.reach(_COLUMNS), _CHANNELS]
    grid = Grid(
        f"one {down.extent} x {across.extent} window of a convolution",
        (*lengths_of(out), lengths_of(images)[3]),
        [GridTensor(images, reaches, formats[0])],
        [GridTensor(out, _PIXELS, fp32)],
        [GridTensor(filters, [_OUTPUTS, None, None, _CHANNELS], formats[1]), *_bias_parts(bias)],
        summed=True,
        multiples={
            _OUTPUTS.axis: kernel.system.tensor.columns,
            _CHANNELS.axis: unit_depth(space, formats),
        },
        cycles=cycles,
    )
    stream_blocks(space, grid, work)


def convolve_depthwise(
    space: Workspace,
    images: Tensor,
    taps: Tensor,
    out: Tensor,
    slides: Slides,
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> None:
    """Each channel by itself, on the vector processors. `taps` is (rows, columns, channels)."""

    def work(block: TileBlock) -> None:
        vector = space.kernel.tile.vector
        vector.run(lambda: 0.0, [], block.outputs)
        for tap, pixels, sums in _each_tap(space, block, slides):
            vector.run(lambda s, x, w: s + x * w, [sums, pixels, block.inputs[1][tap]], sums)
        finish(space, block, block.inputs[2:], activation)

    weights = [GridTensor(taps, [None, None, _OUTPUTS]), *_bias_parts(bias)]
    _by_channel(space, images, out, slides, weights, work)


def max_pool(space: Workspace, images: Tensor, out: Tensor, slides: Slides) -> None:
    # FP32 would round these.
    precision = images.dtype if images.dtype in (int32, uint32) else fp32
    least = {int32: -(2**31), uint32: 0}.get(precision, -math.inf)

    def work(block: TileBlock) -> None:
        vector = space.kernel.tile.vector
        vector.run(lambda: least, [], block.outputs, precision=precision)
        for _, pixels, best in _each_tap(space, block, slides):
            vector.run(Value.maximum, [best, pixels], best, precision=precision)

    _by_channel(space, images, out, slides, [], work, precision)


def mean_pool(
    space: Workspace, images: Tensor, out: Tensor, slides: Slides, count_padding: bool
) -> None:
    def work(block: TileBlock) -> None:
        def mean(total: Value) -> Value:
            if count_padding:
                return total * (1 / (slides[0].taps * slides[1].taps))
            counts = []
            for axis, slide in enumerate(slides, 1):
                first = (total.positions(axis) + block.starts[axis]) * slide.stride - slide.padding
                counts.append((first + slide.taps).minimum(images.shape[axis]) - first.maximum(0))
            return total * (1 / (counts[0] * counts[1]))

        vector = space.kernel.tile.vector
        vector.run(lambda: 0.0, [], block.outputs)
        for _, pixels, sums in _each_tap(space, block, slides):
            vector.run(lambda s, x: s + x, [sums, pixels], sums)
        vector.run(mean, block.outputs, block.outputs)

    _by_channel(space, images, out, slides, [], work)


def _by_channel(
    space: Workspace,
    images: Tensor,
    out: Tensor,
    slides: Slides,
    weights: list[GridTensor],
    work: Callable[[TileBlock], None],
    held: Format = fp32,
) -> None:
    (down, across), vector = slides, space.kernel.system.vector
    grid = Grid(
        f"one {down.extent} x {across.extent} window",
        lengths_of(out),
        [GridTensor(images, [_IMAGES, down.reach(_ROWS), across.reach(_COLUMNS), _OUTPUTS])],
        [GridTensor(out, _PIXELS, held)],
        weights,
        cycles=lambda block: (
            down.taps
            * across.taps
            * (vector.startup_cycles + math.prod(block) / vector.lanes_32bit)
        ),
    )
    stream_blocks(space, grid, work)


def _each_tap(
    space: Workspace, block: TileBlock, slides: Slides
) -> Iterator[tuple[tuple[Int, Int], Tensor, Tensor]]:
    """A loop over the window. Gives the pixels under a tap, and the outputs that they go to.

    Outputs for which the tap lies in the padding are left out.
    """
    image, (sums,) = block.inputs[0], block.outputs
    for number in space.kernel.loop(slides[0].taps * slides[1].taps):
        tap = number // slides[1].taps, number % slides[1].taps
        read, written = [slice(None)], [slice(None)]
        for axis, slide in enumerate(slides, 1):
            shift = tap[axis - 1] * slide.dilation - slide.overhang(block.starts[axis])
            first = ceil_div(maximum(-shift, 0), slide.stride)
            start = maximum(first * slide.stride + shift, 0)
            under = ceil_div(maximum(image.shape[axis] - start, 0), slide.stride)
            count = minimum(under, maximum(sums.shape[axis] - first, 0))
            read.append(slice(start, start + count * slide.stride, slide.stride))
            written.append(slice(first, first + count))
        yield tap, image[tuple(read)], sums[tuple(written)]


def _bias_parts(bias: Tensor | None) -> list[GridTensor]:
    return [] if bias is None else [GridTensor(bias, [_OUTPUTS])]
