"""Work along one axis of any length.

An axis that fits a tile takes one pass over HBM. A longer one is cut into pieces, whose partial
results are reduced in turn.
"""

from collections.abc import Callable, Sequence

from maiaray.kernels.broadcast import Pieces, map_blocks
from maiaray.lang import Format, Int, Tensor, Value, ceil_div, fp32, round_up
from maiaray.operators.context import Context, shape_of

_LEAST_COLUMNS = 32
"""Of a block that is reduced down its rows."""
_LEAST_PIECE = 1024
_PADDING_BYTES = 64

Fold = Callable[[Value, int], Value]


def unchanged(value: Value) -> Value:
    return value


def fold_along(
    context: Context,
    fold: Fold,
    inputs: list[Tensor],
    out: Tensor,
    axis: int,
    before: Callable[..., Value] = unchanged,
    after: Callable[[Value], Value] = unchanged,
    precision: Format = fp32,
) -> None:
    """`out = after(fold(before(*inputs)))` along an axis, which `out` has with length 1."""
    (out, *inputs), along = turned([out, *inputs], axis)
    shape = list(shape_of(inputs[0]))
    length, most = shape[along], most_at_once(context, inputs, None, along)
    if length <= most:

        def program(*values: Value) -> Value:
            return after(fold(before(*values), along))

        map_blocks(context.space, program, inputs, [out], whole=along, precision=precision)
        return
    pieces = Pieces(piece_width(context, inputs[0], along, most, 1))
    shape[along] = ceil_div(length, pieces.width)
    partials = context.scratch(shape, precision)

    def part(_: Int, *values: Value) -> Value:
        return fold(before(*values), along)

    map_blocks(
        context.space, part, inputs, [partials], whole=along, pieces=pieces, precision=precision
    )
    fold_along(context, fold, [partials], out, len(shape) + along, after=after, precision=precision)


def turned(tensors: Sequence[Tensor], axis: int) -> tuple[list[Tensor], int]:
    """Views in which `axis` is last or last but one, and which of those it is."""
    last = len(tensors[0].shape) - 1
    if axis == last:
        return list(tensors), -1
    order = [each for each in range(last) if each != axis]
    return [each.permute(*order, axis, last) for each in tensors], -2


def most_at_once(context: Context, inputs: Sequence[Tensor], out: Tensor | None, along: int) -> int:
    """How much of an axis a tile can take at once, in any format."""
    space, tiles = context.space, context.kernel.tile.count
    free_bytes = space.activations.tile_bytes(tiles) // len(inputs)
    if out is not None:
        free_bytes = min(free_bytes, space.results.tile_bytes(tiles))
    each_bytes = fp32.group_bytes
    if along == -2:
        group_bytes = max(each.dtype.group_bytes for each in (*inputs, out or inputs[0]))
        each_bytes = max(min(shape_of(inputs[0])[-1], _LEAST_COLUMNS) * each_bytes, group_bytes)
    return max((free_bytes - _PADDING_BYTES) // each_bytes, 1)


def piece_width(context: Context, x: Tensor, along: int, most: int, results: int) -> int:
    """Enough pieces for every tile, each of which holds at least the results that it gives."""
    kernel, length = context.kernel, shape_of(x)[along]
    group = x.dtype.group if along == -1 else 1
    fair = max(ceil_div(length, kernel.cluster.count * kernel.tile.count), _LEAST_PIECE)
    widest = most - most % group
    wanted = min(round_up(max(fair, 4 * results), group), widest)
    for width in (*range(wanted, 2 * results - 1, -group), *range(widest, wanted, -group)):
        if not 0 < length % width < results:
            return int(width)
    raise context.space.too_small(f"a piece of {x.name} that is twice the {results} it gives")
