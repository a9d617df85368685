"""Streams the blocks of a grid from HBM through every tile, and back."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from maiaray.kernels.grid import Grid, GridTensor, Sizes, choose_cut
from maiaray.kernels.workspace import Stream, Workspace
from maiaray.lang import Int, Tensor, ceil_div


class TileBlock(NamedTuple):
    """What one tile holds. A tile without work has empty outputs."""

    inputs: list[Tensor]
    """The grid's inputs, and then its weights."""
    outputs: list[Tensor]
    starts: list[Int]
    """Its first point on each axis of the grid."""
    is_first: Int
    is_last: Int
    """Among the steps along a summed axis."""


def stream_blocks(
    space: Workspace, grid: Grid, work: Callable[[TileBlock], None] | None, **storing: Any
) -> None:
    """Have `work` fill each block's outputs. Without it, they are the inputs as held.

    `storing` has options for the DMA that converts the outputs on their way out.
    """
    if not all(grid.lengths):
        return
    kernel = space.kernel
    block, tiles, spare_axis = choose_cut(space, grid)
    space.launch(*(part.tensor for part in grid.inputs))
    span = tuple(size * count for size, count in zip(block, tiles, strict=True))
    counts = [ceil_div(length, size) for length, size in zip(grid.lengths, span, strict=True)]
    steps = counts.pop() if grid.summed else 1
    places = unravel(kernel.tile.index, tiles)
    if math.prod(tiles) < kernel.tile.count:
        places[spare_axis] += (kernel.tile.index >= math.prod(tiles)) * tiles[spare_axis]

    for number in space.dealt(math.prod(counts)):
        item = unravel(number, counts)
        window = _Window(item + [0] * grid.summed, places, block, span)
        targets = [window.of_cluster(part) for part in grid.outputs]
        leaving = space.results.staged.next_parts([(each.shape, each.dtype) for each in targets])
        pieces = [window.of_tile(*pair) for pair in zip(grid.outputs, leaving, strict=True)]
        results = space.sums.next_parts(list(map(_held, grid.outputs, pieces))) if work else []
        for step in kernel.loop(steps):
            window = _Window(item + [step] * grid.summed, places, block, span)
            held = window.load(space.activations, grid.inputs)
            held += window.load(space.weights, grid.weights)
            if work:
                work(TileBlock(held, results, window.mine, step == 0, step == steps - 1))
            else:
                results = held
        for result, piece in zip(results, pieces, strict=True):
            space.results.tile_copy(result, piece, **storing)
        for staged, target in zip(leaving, targets, strict=True):
            space.results.cluster_dma.copy(staged, target)


def unravel(number: Int, lengths: Sequence[Int]) -> list[Int]:
    """The index of an element, from its number in row-major order."""
    index: list[Int] = []
    for length in reversed(lengths):
        index.insert(0, number % length)
        number = number // length
    return index


class _Window:
    """Where a cluster and its tiles are in the grid."""

    def __init__(self, item: list[Int], places: list[Int], block: Sizes, span: Sizes) -> None:
        self._block, self._span = block, span
        self._ours = [index * size for index, size in zip(item, span, strict=True)]
        self.mine = [
            first + place * size
            for first, place, size in zip(self._ours, places, block, strict=True)
        ]

    def of_cluster(self, part: GridTensor) -> Tensor:
        index = [self._ours[each.axis] if each else 0 for each in part.reaches[: part.indexed]]
        slices = [
            each.span(self._ours[each.axis], self._span[each.axis]) if each else slice(None)
            for each in part.reaches[part.indexed :]
        ]
        return part.tensor[(*index, *slices)]

    def of_tile(self, part: GridTensor, staged: Tensor) -> Tensor:
        slices = []
        for reach in part.reaches[part.indexed :]:
            if reach is None:
                slices.append(slice(None))
                continue
            origin = reach.span(self._ours[reach.axis], 1).start
            mine = reach.span(self.mine[reach.axis], self._block[reach.axis])
            slices.append(slice(mine.start - origin, mine.stop - origin))
        return staged[tuple(slices)]

    def load(self, stream: Stream, parts: Sequence[GridTensor]) -> list[Tensor]:
        if not parts:
            return []
        pieces = list(map(self.of_tile, parts, stream.stage(*map(self.of_cluster, parts))))
        held = stream.held.next_parts(list(map(_held, parts, pieces)))
        for part, piece, block in zip(parts, pieces, held, strict=True):
            stream.tile_copy(piece, block, transpose=part.transpose)
        return held


def _held(part: GridTensor, piece: Tensor) -> tuple[Sequence[Int], Any]:
    shape = (*piece.shape[:-2], *piece.shape[:-3:-1]) if part.transpose else piece.shape
    return shape, part.held or piece.dtype
