"""Many matrix multiplies at once, dealt out to the tiles."""

import math
from collections.abc import Sequence

from maiaray.kernels.blocks import TileBlock, stream_blocks, unravel
from maiaray.kernels.broadcast import lengths_of, padded
from maiaray.kernels.factor import is_scaled
from maiaray.kernels.grid import Grid, GridTensor, Reach
from maiaray.kernels.multiply import Activation, finishing
from maiaray.kernels.workspace import Workspace, nth
from maiaray.lang import Format, Int, Tensor, ceil_div, fp32, high, maximum, minimum


def batched_multiply(
    space: Workspace,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    *,
    transposed: bool,
    formats: tuple[Format, Format],
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> None:
    """`multiply` for each index of the leading axes, which stretch as in NumPy."""
    kernel, unit = space.kernel, space.kernel.system.tensor
    *batch, height, width = lengths_of(out)
    rows, columns, inner = (Reach(len(batch) + axis) for axis in range(3))
    turning = not transposed and is_scaled(formats[1])

    def part(
        tensor: Tensor, last: list[Reach], held: Format, transpose: bool = False
    ) -> GridTensor:
        tensor = padded(tensor, len(batch) + 2)
        leading = [Reach(a) if tensor.shape[a] == batch[a] else None for a in range(len(batch))]
        return GridTensor(tensor, [*leading, *last], held, transpose)

    def work(block: TileBlock) -> None:
        (held_left, held_right, *held_bias), (sums,) = block.inputs, block.outputs
        for number in kernel.loop(math.prod(sums.shape[:-2])):
            index = unravel(number, [maximum(length, 1) for length in sums.shape[:-2]])
            kernel.tile.tensor.multiply(
                *(_matrix(each, index) for each in (held_left, held_right, sums)),
                accumulate=1 - block.is_first,
                transposed=transposed or turning,
            )
        finish(space, block, held_bias, activation)

    weights = [part(right, [columns, inner][:: 1 if transposed else -1], formats[1], turning)]
    grid = Grid(
        "one block of a multiply",
        (*batch, height, width, lengths_of(left)[-1]),
        [part(left, [rows, inner], formats[0])],
        [part(out, [rows, columns], fp32)],
        weights + ([] if bias is None else [GridTensor(bias, [columns])]),
        summed=True,
        multiples={
            rows.axis: unit.rows,
            columns.axis: unit.columns,
            inner.axis: unit_depth(space, formats),
        },
        cycles=lambda block: math.prod(block[:-3]) * tensor_cycles(space, formats, *block[-3:]),
    )
    stream_blocks(space, grid, work)


def finish(
    space: Workspace, block: TileBlock, bias: Sequence[Tensor], activation: Activation | None
) -> None:
    """After a block's last step, add any bias to its sums and apply any activation."""
    if bias or activation:
        with space.kernel.when(block.is_last):
            (sums,) = block.outputs
            space.kernel.tile.vector.run(finishing(activation), [sums, *bias], sums)


def unit_depth(space: Workspace, formats: Sequence[Format]) -> int:
    wider = max(formats, key=lambda dtype: dtype.element_bits)
    depth: int = getattr(space.kernel.system.tensor, f"depth_{wider.tensor_class}")
    return depth


def tensor_cycles(
    space: Workspace, formats: Sequence[Format], rows: int, columns: int, depth: int, taps: int = 1
) -> float:
    """A guess at one instruction of the tensor unit, for choosing blocks."""
    unit = space.kernel.system.tensor
    storing = unit.rows * unit.columns * fp32.group_bytes / unit.output_bandwidth_bytes_per_cycle
    each = max(taps * ceil_div(depth, unit_depth(space, formats)), storing)
    return unit.startup_cycles + ceil_div(rows, unit.rows) * ceil_div(columns, unit.columns) * each


def _matrix(tensor: Tensor, index: Sequence[Int]) -> Tensor:
    pairs = zip(index, tensor.shape, strict=False)
    return tensor[tuple(minimum(at, maximum(length - 1, 0)) for at, length in pairs)]


def multiply_heads(
    space: Workspace, left: Tensor, right: Tensor, out: Tensor, *, transposed: bool
) -> None:
    """`out[:, h] = left[:, h] @ right[h]`, or with `right[h].T`. A tile takes a head at a time."""
    kernel, cluster, tile = space.kernel, space.kernel.cluster, space.kernel.tile
    heads, width = high(right.shape[0]), high(out.shape[2])
    tiles = min(ceil_div(heads, cluster.count), tile.count)
    column_bytes = high(left.shape[2]) * right.dtype.group_bytes
    columns = min(space.weights.tile_bytes(tiles) // column_bytes, width)
    sums_bytes = min(space.sums.slot_bytes, space.results.staged.slot_bytes // tiles)
    rows = min(
        space.activations.tile_bytes(tiles) // high(left[:1, 0].size_bytes),
        sums_bytes // (max(columns, 1) * fp32.group_bytes),
    )
    if min(columns, rows) < 1:
        raise space.too_small("one row of a head's multiply")
    mine, across = nth(tile.index, 1), ceil_div(width, columns)
    space.launch(left)
    for item in space.dealt(ceil_div(heads, tiles) * across):
        ours, some = nth(item // across, tiles), nth(item % across, columns)
        (staged,) = space.weights.stage(right[ours, some] if transposed else right[ours, :, some])
        (matrix,) = space.weights.fetch(staged[mine])
        for block in kernel.loop(ceil_div(left.shape[0], rows)):
            those = nth(block, rows)
            (staged,) = space.activations.stage(left[those, ours].permute(1, 0, 2))
            (held,) = space.activations.fetch(staged[mine])
            target = out[those, ours, some].permute(1, 0, 2)
            sums = space.sums.next(target[mine].shape, fp32)
            own = slice(sums.shape[0] * sums.shape[1])
            tile.tensor.multiply(held[0, own], matrix[0], sums[0, own], transposed=transposed)
            space.results.store([sums], [target], mine)
