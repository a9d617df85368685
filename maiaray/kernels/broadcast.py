"""Vector programs and copies over tensors of any number of axes, which stretch as in NumPy."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

from maiaray.errors import ProgramError
from maiaray.kernels.blocks import TileBlock, stream_blocks
from maiaray.kernels.grid import Grid, GridTensor, Reach
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Format, Tensor, ceil_div, fp32, high


class Pieces(NamedTuple):
    """Cuts a long axis. Each piece gives `results` neighbouring elements of each output."""

    width: int
    results: int = 1


def map_blocks(
    space: Workspace,
    function: Callable[..., Any],
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    *,
    whole: int | None = None,
    pieces: Pieces | None = None,
    precision: Format = fp32,
) -> None:
    """`outputs = function(*inputs)`, on blocks of any shape. All lengths are fixed.

    The function sees all of the axis `whole`, which is -1 or -2. Or it sees one of its `pieces`,
    and its first argument is where that begins.
    """
    axes = max(len(outputs[0].shape), 2 if whole else 1)
    tensors = _merged([padded(each, axes) for each in (*outputs, *inputs)], whole)
    shape = lengths_of(tensors[0])
    kept = len(shape) + whole if whole else None
    walked = [axis for axis in range(len(shape)) if axis != kept]
    lengths = [shape[axis] for axis in walked]
    if pieces and kept is not None:
        lengths.append(ceil_div(shape[kept], pieces.results))

    def part(tensor: Tensor, width: int) -> GridTensor:
        reaches: list[Reach | None] = [None] * len(shape)
        for number, axis in enumerate(walked):
            if tensor.shape[axis] == shape[axis]:
                reaches[axis] = Reach(number)
        if pieces and kept is not None and (width == 1 or high(tensor.shape[kept]) > 1):
            reaches[kept] = Reach(len(walked), width, width)
        return GridTensor(tensor, reaches)

    def work(block: TileBlock) -> None:
        start = [block.starts[-1] * pieces.width] if pieces else []
        # Past the last piece, a result of several elements would have nowhere to go.
        with space.kernel.when(block.outputs[0].size > 0) if pieces else nullcontext():
            space.kernel.tile.vector.run(
                lambda *values: function(*start, *values),
                block.inputs,
                block.outputs,
                precision=precision,
            )

    width, results = pieces or (1, 1)
    read = [part(each, width) for each in tensors[len(outputs) :]]
    written = [part(each, results) for each in tensors[: len(outputs)]]
    lanes = space.kernel.system.vector.lanes_32bit
    longest = max((high(each.shape[whole]) for each in tensors), default=1) if whole else 1
    grid = Grid(
        f"a row of {width if pieces else longest} elements" if whole else "one group of elements",
        tuple(lengths),
        read,
        written,
        single=[len(walked)] if pieces else [],
        cycles=lambda block: sum(math.prod(each.extents(block)) for each in read + written) / lanes,
    )
    stream_blocks(space, grid, work)


def copy_blocks(
    space: Workspace, source: Tensor, target: Tensor, *, transpose: bool = False, **storing: Any
) -> None:
    """Copy between HBM tensors by way of the tiles' reshapers, which convert and transpose."""
    if not transpose:
        target, source = _merged([target, source], None)
    reaches = [Reach(axis) for axis in range(len(source.shape))]
    turned = [*reaches[:-2], *reaches[:-3:-1]] if transpose else reaches
    # Groups cannot be turned as they are. FP32 holds all their values.
    held = fp32 if transpose and source.dtype.group > 1 else None
    read, written = GridTensor(source, reaches, held, transpose), GridTensor(target, turned)
    grid = Grid("one group of elements", lengths_of(source), [read], [written])
    stream_blocks(space, grid, None, **storing)


def lengths_of(tensor: Tensor) -> tuple[int, ...]:
    """Its shape, which must be fixed."""
    if not all(isinstance(length, int) for length in tensor.shape):
        raise ProgramError(f"{tensor.name} has a length that is known only when the kernel runs.")
    return tuple(map(high, tensor.shape))


def padded(tensor: Tensor, axes: int) -> Tensor:
    """With leading axes of length 1, to make that many."""
    return tensor[(None,) * (axes - len(tensor.shape))]


def viewed(tensor: Tensor, *shape: int) -> Tensor | None:
    """The tensor in another shape, if its gaps and groups allow that."""
    try:
        return tensor if lengths_of(tensor) == shape else tensor.reshape(*shape)
    except ProgramError:
        return None


def _merged(tensors: list[Tensor], whole: int | None) -> list[Tensor]:
    """Join neighbouring axes where every tensor can. The first has the full shape."""
    for axis in reversed(range(len(tensors[0].shape) - 1 + (whole or 0))):
        full = math.prod(lengths_of(tensors[0])[axis : axis + 2])
        joined = []
        for tensor in tensors:
            shape = lengths_of(tensor)
            length = shape[axis] * shape[axis + 1]
            view = viewed(tensor, *shape[:axis], length, *shape[axis + 2 :])
            if view is not None and length in (1, full):
                joined.append(view)
        if len(joined) == len(tensors):
            tensors = joined
    return tensors
