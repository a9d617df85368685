"""Matrix multiply from HBM to HBM, tiled over every tile and double-buffered at both levels."""

from maiaray.errors import ProgramError
from maiaray.kernels.rows import map_elements
from maiaray.kernels.tiling import Tiling, choose_tiling
from maiaray.kernels.workspace import Workspace
from maiaray.lang import Int, Tensor, ceil_div, fp32, high, minimum


def multiply(space: Workspace, left: Tensor, right: Tensor, out: Tensor) -> None:
    """`out = left @ right.T`: `right` has a row for each output, as checkpoints store weights."""
    if not _may_match(left, right, out):
        raise ProgramError(f"Cannot multiply {left!r} by the transpose of {right!r} into {out!r}.")
    if not high(out.size):
        return
    tiling = choose_tiling(space, left, right, out)
    cluster = space.kernel.cluster
    if tiling.ranges == 1:
        _multiply(space, tiling, cluster.index, left, right, out)
        return
    partials = space.kernel.device.buffer((tiling.ranges, *map(high, out.shape)), fp32)
    partials = partials[:, : out.shape[0], : out.shape[1]]
    part = cluster.index % tiling.ranges
    ours = slice(part * tiling.range_depth, (part + 1) * tiling.range_depth)
    _multiply(
        space, tiling, cluster.index // tiling.ranges, left[:, ours], right[:, ours], partials[part]
    )
    terms = [partials[each] for each in range(tiling.ranges)]
    map_elements(space, lambda first, *others: sum(others, first), terms, [out])


def _multiply(
    space: Workspace, tiling: Tiling, cluster: Int, left: Tensor, right: Tensor, out: Tensor
) -> None:
    kernel, tile = space.kernel, space.kernel.tile.index
    (height, depth), width = left.shape, right.shape[0]
    across = tiling.columns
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
            for step in kernel.loop(ceil_div(depth, tiling.step_depth)):
                inner = slice(step * tiling.step_depth, (step + 1) * tiling.step_depth)
                (staged_right,) = space.weights.stage(_if_used(right[columns, inner], target))
                (staged_left,) = space.activations.stage(_if_used(left[rows, inner], target))
                (held_right,) = space.weights.fetch(_if_used(staged_right[my_columns], sums))
                (held_left,) = space.activations.fetch(_if_used(staged_left[my_rows], sums))
                kernel.tile.tensor.multiply(
                    held_left, held_right, sums, accumulate=step > 0, transposed=True
                )
            space.results.store([sums], [target], my_rows, my_columns)


def _may_match(left: Tensor, right: Tensor, out: Tensor) -> bool:
    if any(len(tensor.shape) != 2 for tensor in (left, right, out)):
        return False
    (height, depth), (width, right_depth) = left.shape, right.shape
    needs = (depth > 0, right_depth == depth, out.shape[0] == height, out.shape[1] == width)
    return all(map(high, needs))


def _if_used(operand: Tensor, result: Tensor) -> Tensor:
    """Nothing of `operand`, for a unit whose part of the result is empty."""
    return operand[:, : operand.shape[1] * (minimum(*result.shape) > 0)]
