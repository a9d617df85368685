"""Matrix multiply from HBM to HBM, tiled over every tile and double-buffered at both levels."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from maiaray.errors import ProgramError
from maiaray.kernels.workspace import Workspace, too_small
from maiaray.lang import Int, Tensor, ceil_div, fp32, high, minimum, round_up


@dataclass(frozen=True)
class Split:
    """How one axis of the result is dealt out."""

    clusters: int
    tiles: int
    block: int
    """The most that a tile takes in one pass."""
    granule: int

    def passes(self, length: Int) -> Int:
        return ceil_div(length, self.clusters * self.tiles * self.block)

    def granules(self, length: int) -> int:
        """How many the busiest tile takes in all."""
        return ceil_div(length, self.clusters * self.tiles * self.granule)

    def busiest(self, length: int, tiles: int) -> int:
        """How much of the axis that many tiles take in all, at most."""
        return min(self.granules(length) * self.granule * tiles, length)

    def slices(self, length: Int, turn: Int, cluster: Int, tile: Int) -> tuple[slice, slice]:
        """A cluster's part of a pass, and a tile's part of that. The last pass is shared evenly."""
        first = turn * self.clusters * self.tiles * self.block
        even = round_up(ceil_div(length - first, self.clusters * self.tiles), self.granule)
        share = minimum(even, self.block)
        first += cluster * self.tiles * share
        return slice(first, first + self.tiles * share), slice(tile * share, (tile + 1) * share)


@dataclass(frozen=True)
class Tiling:
    rows: Split
    columns: Split
    depth: int


def multiply(space: Workspace, left: Tensor, right: Tensor, out: Tensor) -> None:
    """`out = left @ right.T`: `right` has a row for each output, as checkpoints store weights."""
    kernel = space.kernel
    cluster, tile = kernel.cluster.index, kernel.tile.index
    if not _may_match(left, right, out):
        raise ProgramError(f"Cannot multiply {left!r} by the transpose of {right!r} into {out!r}.")
    if not high(out.size):
        return
    (height, depth), width = left.shape, right.shape[0]
    tiling = choose_tiling(space, left, right, out)
    across = tiling.columns
    for row_turn in kernel.loop(tiling.rows.passes(height)):
        rows, my_rows = tiling.rows.slices(
            height, row_turn, cluster // across.clusters, tile // across.tiles
        )
        for column_turn in kernel.loop(across.passes(width)):
            columns, my_columns = across.slices(
                width, column_turn, cluster % across.clusters, tile % across.tiles
            )
            target = out[rows, columns]
            sums = space.sums.next(target[my_rows, my_columns].shape, fp32)
            for step in kernel.loop(ceil_div(depth, tiling.depth)):
                inner = slice(step * tiling.depth, (step + 1) * tiling.depth)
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


def choose_tiling(space: Workspace, left: Tensor, right: Tensor, out: Tensor) -> Tiling:
    """The tiling that looks quickest. This guess only picks a schedule; the emulator times it."""
    tilings = list(_tilings(space, left, right, out))
    if not tilings:
        raise too_small("one block of a multiply")
    return min(tilings, key=partial(_guess_cycles, space, left, right))


def _tilings(space: Workspace, left: Tensor, right: Tensor, out: Tensor) -> Iterator[Tiling]:
    kernel, unit = space.kernel, space.kernel.system.tensor
    (height, depth), width = map(high, left.shape), high(right.shape[0])
    tiles = kernel.tile.count
    most_sums = min(
        space.sums.slot_bytes // fp32.group_bytes,
        space.results.staged.slot_bytes // tiles // out.dtype.group_bytes,
    )
    tallest, shallowest = most_sums // min(width, unit.columns), min(depth, unit.depth_bf16)
    for row_clusters, column_clusters in _factor_pairs(kernel.cluster.count):
        for row_tiles, column_tiles in _factor_pairs(tiles):
            left_elements = space.activations.tile_bytes(row_tiles) // left.dtype.group_bytes
            right_elements = space.weights.tile_bytes(column_tiles) // right.dtype.group_bytes
            for rows in _splits(height, row_clusters, row_tiles, unit.rows, tallest):
                widest = min(most_sums // rows.block, right_elements // shallowest)
                columns = next(
                    _splits(width, column_clusters, column_tiles, unit.columns, widest), None
                )
                if columns is None:
                    continue
                deepest = min(left_elements // rows.block, right_elements // columns.block)
                if step := _even_block(depth, 1, unit.depth_bf16, deepest):
                    yield Tiling(rows, columns, step)


def _factor_pairs(count: int) -> list[tuple[int, int]]:
    return [(factor, count // factor) for factor in range(1, count + 1) if count % factor == 0]


def _splits(length: int, clusters: int, tiles: int, granule: int, most: int) -> Iterator[Split]:
    """Ever smaller blocks, each the smallest for its number of passes."""
    while block := _even_block(length, clusters * tiles, granule, most):
        yield Split(clusters, tiles, block, granule)
        most = block * 7 // 8


def _even_block(length: int, sharers: int, granule: int, most: int) -> int:
    """The smallest block that needs no more passes than one of `most`; 0 if none fits."""
    if length <= min(granule, most):
        return length
    if most < granule:
        return 0
    passes = ceil_div(length, sharers * (most - most % granule))
    return round_up(ceil_div(length, sharers * passes), granule)


def _guess_cycles(space: Workspace, left: Tensor, right: Tensor, tiling: Tiling) -> float:
    system = space.kernel.system
    (height, depth), width = map(high, left.shape), high(right.shape[0])
    rows, columns = tiling.rows, tiling.columns
    row_passes, column_passes = high(rows.passes(height)), high(columns.passes(width))
    steps = row_passes * column_passes * ceil_div(depth, tiling.depth)
    blocks = rows.granules(height) * columns.granules(width)
    computing = blocks * depth / system.tensor.depth_bf16 + steps * system.tensor.startup_cycles

    def traffic_bytes(left_rows: int, right_rows: int) -> int:
        left_bytes = left_rows * column_passes * high(left[:1].size_bytes)
        return left_bytes + right_rows * row_passes * high(right[:1].size_bytes)

    by_tile = traffic_bytes(rows.busiest(height, 1), columns.busiest(width, 1))
    by_cluster = traffic_bytes(
        rows.busiest(height, rows.tiles), columns.busiest(width, columns.tiles)
    )
    by_chip = traffic_bytes(height * columns.clusters, width * rows.clusters)
    reading = max(
        by_chip * system.clock.compute_hz / system.hbm.bandwidth_bytes_per_s,
        by_cluster / system.noc.port_bandwidth_bytes_per_cycle,
    )
    spreading = max(
        by_tile / system.tile.dma_bandwidth_bytes_per_cycle,
        by_tile * space.kernel.tile.count / system.noc.cluster_bandwidth_bytes_per_cycle,
    )
    stages = (computing, reading, spreading)
    return max(stages) + sum(stages) / steps
