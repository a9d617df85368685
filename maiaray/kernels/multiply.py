"""Matrix multiply from HBM to HBM, tiled over every tile and double-buffered at both levels."""

from collections.abc import Callable
from typing import Any

from maiaray.errors import ProgramError
from maiaray.kernels.broadcast import map_blocks
from maiaray.kernels.rows import map_elements
from maiaray.kernels.tiling import Reading, Tiling, choose_tiling
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Format, Int, Tensor, Value, ceil_div, fp32, high, minimum

Activation = Callable[[Value], Any]


def multiply(
    space: Workspace,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    *,
    transposed: bool = True,
    formats: tuple[Format, Format] | None = None,
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> None:
    """`out = activation(left @ right.T + bias)`, as checkpoints store weights.

    Unless `transposed`, it is `left @ right`. The tiles' DMA converts the operands to `formats`.
    """
    if not _may_match(left, right, out, transposed):
        turned = "the transpose of " * transposed
        raise ProgramError(f"Cannot multiply {left!r} by {turned}{right!r} into {out!r}.")
    if not high(out.size):
        return
    reading = Reading(*(formats or (left.dtype, right.dtype)), transposed, bias is not None)
    tiling = choose_tiling(space, left, right, out, reading)
    cluster = space.kernel.cluster
    if tiling.ranges == 1:
        _multiply(space, tiling, reading, cluster.index, left, right, out, bias, activation)
        return
    partials = space.kernel.device.buffer((tiling.ranges, *map(high, out.shape)), fp32)
    partials = partials[:, : out.shape[0], : out.shape[1]]
    part = cluster.index % tiling.ranges
    ours = slice(part * tiling.range_depth, (part + 1) * tiling.range_depth)
    left, right = left[:, ours], right[:, ours] if transposed else right[ours]
    _multiply(space, tiling, reading, cluster.index // tiling.ranges, left, right, partials[part])
    terms = [partials[each] for each in range(tiling.ranges)]
    if bias is None:
        map_elements(space, finishing(activation), terms, [out])
    else:
        map_blocks(space, finishing(activation), [*terms, bias], [out])


def finishing(activation: Activation | None) -> Callable[..., Any]:
    """The vector program that adds its inputs, and applies any activation."""

    def program(first: Value, *others: Value) -> Any:
        total = sum(others, first)
        return activation(total) if activation else total

    return program


def is_scaled(dtype: Format) -> bool:
    """The tensor unit needs the blocks of such a format to run along the summed axis."""
    return dtype.name.startswith("mx")


def _multiply(
    space: Workspace,
    tiling: Tiling,
    reading: Reading,
    cluster: Int,
    left: Tensor,
    right: Tensor,
    out: Tensor,
    bias: Tensor | None = None,
    activation: Activation | None = None,
) -> None:
    kernel, tile = space.kernel, space.kernel.tile.index
    height, depth = left.shape
    width = right.shape[0 if reading.transposed else 1]
    across = tiling.columns
    turning = not reading.transposed and is_scaled(reading.right)

    def of_right(tensor: Tensor, columns: slice, inner: slice, result: Tensor) -> Tensor:
        if reading.transposed:
            return _if_used(tensor[columns, inner], result, 1)
        return _if_used(tensor[inner, columns], result, 0)

    for row_turn in kernel.loop(ceil_div(height, tiling.rows.pass_length)):
        rows, my_rows = tiling.rows.slices(
            height, row_turn, cluster // across.clusters, tile // across.tiles
        )
        for column_turn in kernel.loop(ceil_div(width, across.pass_length)):
            columns, my_columns = across.slices(
                width, column_turn, cluster % across.clusters, tile % across.tiles
            )
            target = out[rows, columns]
            sums = space.sums.next(target[my_rows, my_columns].shape, fp32)
            terms = [sums]
            if bias is not None:
                # A slot of the operands' rings would cost them their double buffering.
                mine = space.weights.stage(bias[columns])[0][my_columns]
                terms.append(space.results.held.next(mine.shape, mine.dtype))
                space.weights.tile_copy(mine, terms[1])
            for step in kernel.loop(ceil_div(depth, tiling.step_depth)):
                inner = slice(step * tiling.step_depth, (step + 1) * tiling.step_depth)
                (staged_right,) = space.weights.stage(of_right(right, columns, inner, target))
                (staged_left,) = space.activations.stage(_if_used(left[rows, inner], target, 1))
                my_right = of_right(staged_right, my_columns, slice(None), sums)
                my_left = _if_used(staged_left[my_rows], sums, 1)
                held_right = space.weights.fetch_as(my_right, reading.right, turning)
                held_left = space.activations.fetch_as(my_left, reading.left)
                kernel.tile.tensor.multiply(
                    held_left,
                    held_right,
                    sums,
                    accumulate=step > 0,
                    transposed=reading.transposed or turning,
                )
            if bias is not None or activation:
                kernel.tile.vector.run(finishing(activation), terms, sums)
            space.results.store([sums], [target], my_rows, my_columns)


def _may_match(left: Tensor, right: Tensor, out: Tensor, transposed: bool) -> bool:
    if any(len(tensor.shape) != 2 for tensor in (left, right, out)):
        return False
    (height, depth), (width, right_depth) = left.shape, right.shape[:: 1 if transposed else -1]
    needs = (depth > 0, right_depth == depth, out.shape[0] == height, out.shape[1] == width)
    return all(map(high, needs))


def _if_used(operand: Tensor, result: Tensor, summed_axis: int) -> Tensor:
    """Nothing of `operand`, for a unit whose part of the result is empty."""
    used = slice(operand.shape[summed_axis] * (minimum(*result.shape) > 0))
    return operand[:, used] if summed_axis else operand[used]
