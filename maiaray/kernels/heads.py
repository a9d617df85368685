"""A small matrix for each head, applied to that head's part of every row."""

from maiaray.kernels.workspace import Workspace, nth
from maiaray.lang import Tensor, ceil_div, fp32, high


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
