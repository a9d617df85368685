"""Chooses how a multiply is cut up. Its guesses only pick a schedule; the emulator times it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from maiaray.kernels.workspace import Workspace
from maiaray.lang import Format, Int, Tensor, ceil_div, fp32, high, minimum, round_up

_NEARLY_AS_QUICK = 1.004
"""Among tilings that look this close to the best, the one of fewest instructions is taken."""

_SIZES_TRIED = 5


@dataclass(frozen=True)
class Split:
    """How one axis of the result is dealt out."""

    clusters: int
    tiles: int
    block: int
    """The most that a tile takes in one pass."""
    granule: int

    @property
    def pass_length(self) -> int:
        return self.clusters * self.tiles * self.block

    def granules(self, length: int) -> int:
        """How many the busiest tile takes in all."""
        return ceil_div(length, self.clusters * self.tiles * self.granule)

    def busiest(self, length: int, tiles: int) -> int:
        """How much of the axis that many tiles take in all, at most."""
        return min(self.granules(length) * self.granule * tiles, length)

    def slices(self, length: Int, turn: Int, cluster: Int, tile: Int) -> tuple[slice, slice]:
        """A cluster's part of a pass, and a tile's part of that. The last pass is shared evenly."""
        first = turn * self.pass_length
        even = round_up(ceil_div(length - first, self.clusters * self.tiles), self.granule)
        share = minimum(even, self.block)
        first += cluster * self.tiles * share
        return slice(first, first + self.tiles * share), slice(tile * share, (tile + 1) * share)


@dataclass(frozen=True)
class Tiling:
    rows: Split
    columns: Split
    ranges: int
    """Groups of clusters that each sum a part of the depth. Their results are then added."""
    range_depth: int
    step_depth: int


class Reading(NamedTuple):
    """How the tensor unit is to read a multiply's operands."""

    left: Format
    right: Format
    transposed: bool
    """Whether `right` has a row for each output in HBM."""
    biased: bool


def choose_tiling(
    space: Workspace, left: Tensor, right: Tensor, out: Tensor, reading: Reading
) -> Tiling:
    planner = _Planner(space, left, right, out, reading)
    guesses = [
        (planner.guess_s(tiling), planner.steps(tiling), tiling) for tiling in planner.tilings()
    ]
    if not guesses:
        raise space.too_small("one block of a multiply")
    enough_s = min(guess_s for guess_s, _, _ in guesses) * _NEARLY_AS_QUICK
    return min((each for each in guesses if each[0] <= enough_s), key=lambda each: each[1::-1])[2]


class _Planner:
    def __init__(
        self, space: Workspace, left: Tensor, right: Tensor, out: Tensor, reading: Reading
    ) -> None:
        self._space, self._reading = space, reading
        self._system = system = space.kernel.system
        self._height, self._depth = map(high, left.shape)
        self._width = high(out.shape[1])
        self._left, self._right, self._out = left.dtype, right.dtype, out.dtype
        wider = max(reading.left, reading.right, key=lambda dtype: dtype.element_bits)
        self._unit_depth: int = getattr(system.tensor, f"depth_{wider.tensor_class or 'bf16'}")

    def tilings(self) -> Iterator[Tiling]:
        layout, reading = self._system.chip, self._reading
        group = math.lcm(*(each.group for each in (self._left, self._right, *reading[:2])))
        for ranges, others in _factor_pairs(layout.clusters):
            range_depth = min(round_up(ceil_div(self._depth, ranges), group), self._depth)
            if (ranges - 1) * range_depth >= self._depth:
                continue
            for clusters in _factor_pairs(others):
                for tiles in _factor_pairs(layout.tiles_per_cluster):
                    yield from self._blockings(ranges, range_depth, group, clusters, tiles)

    def _blockings(
        self, ranges: int, depth: int, group: int, clusters: tuple[int, int], tiles: tuple[int, int]
    ) -> Iterator[Tiling]:
        space, unit = self._space, self._system.tensor
        result = self._out if ranges == 1 else fp32
        staged_bytes = space.results.staged.slot_bytes // self._system.chip.tiles_per_cluster
        most_sums = min(_fitting(space.sums.slot_bytes, fp32), _fitting(staged_bytes, result))
        left_bytes, right_bytes = (
            space.activations.tile_bytes(tiles[0]),
            space.weights.tile_bytes(tiles[1]),
        )
        lefts, rights = (self._left, self._reading.left), (self._right, self._reading.right)
        right_group = 1 if self._reading.transposed else math.lcm(*(each.group for each in rights))
        column_group = math.lcm(result.group, right_group)
        across = math.lcm(unit.columns, column_group)
        shallowest = round_up(min(depth, self._unit_depth), group)
        tallest = min(
            most_sums // round_up(min(self._width, across), column_group),
            _fitting(left_bytes, *lefts) // shallowest,
        )
        for rows in _splits(self._height, clusters[0], tiles[0], unit.rows, tallest):
            widest = min(most_sums // rows.block, _fitting(right_bytes, *rights) // shallowest)
            if self._reading.biased:
                widest = min(
                    widest, _fitting(min(right_bytes, space.results.held.slot_bytes), fp32)
                )
            widest -= widest % column_group
            for columns in _splits(self._width, clusters[1], tiles[1], across, widest):
                deepest = min(
                    _fitting(left_bytes // rows.block, *lefts),
                    _fitting(right_bytes // round_up(columns.block, right_group), *rights),
                )
                whole = math.lcm(self._unit_depth, group)
                for steps in _splits(depth, 1, 1, whole if whole <= deepest else group, deepest):
                    yield Tiling(rows, columns, ranges, depth, steps.block)

    def steps(self, tiling: Tiling) -> int:
        return math.prod(self._passes(tiling)) * ceil_div(tiling.range_depth, tiling.step_depth)

    def guess_s(self, tiling: Tiling) -> float:
        """The slowest stage of the pipeline, and the time to fill and drain the others."""
        system, rows, columns = self._system, tiling.rows, tiling.columns
        height, width, steps = self._height, self._width, self.steps(tiling)
        row_passes, column_passes = self._passes(tiling)
        left_bytes, right_bytes = (
            _bytes(tiling.range_depth, each) for each in (self._left, self._right)
        )
        result_bytes = _bytes(1, self._out if tiling.ranges == 1 else fp32)

        def traffic_bytes(left_rows: int, right_rows: int) -> tuple[float, float]:
            """What those rows of the operands make a unit load, and store."""
            loaded = left_rows * left_bytes * column_passes + right_rows * right_bytes * row_passes
            return loaded, left_rows * right_rows * result_bytes

        by_tile = traffic_bytes(rows.busiest(height, 1), columns.busiest(width, 1))
        by_cluster = traffic_bytes(
            rows.busiest(height, rows.tiles), columns.busiest(width, columns.tiles)
        )
        by_chip = (
            traffic_bytes(height * columns.clusters, width * rows.clusters)[0] * tiling.ranges,
            height * width * result_bytes * tiling.ranges,
        )
        clock, noc, hbm = system.clock, system.noc, system.hbm
        hbm_rate = hbm.bandwidth_bytes_per_s * hbm.efficiency_ppm / 10**6
        port_rate = noc.port_bandwidth_bytes_per_cycle * clock.network_hz
        tile_rate = clock.compute_hz * min(
            system.tile.dma_bandwidth_bytes_per_cycle,
            noc.cluster_bandwidth_bytes_per_cycle / system.chip.tiles_per_cluster,
        )
        outer_s = [
            max(chip / hbm_rate, own / port_rate)
            for chip, own in zip(by_chip, by_cluster, strict=True)
        ]
        inner_s = [own / tile_rate for own in by_tile]
        step_cycles = max(
            ceil_div(tiling.step_depth, self._unit_depth),
            system.tensor.rows
            * system.tensor.columns
            * fp32.group_bytes
            / system.tensor.output_bandwidth_bytes_per_cycle,
        )
        blocks = (
            rows.granules(height)
            * columns.granules(width)
            * columns.granule
            // system.tensor.columns
        )
        cycles = blocks * step_cycles * tiling.range_depth / tiling.step_depth
        computing_s = (cycles + steps * system.tensor.startup_cycles) / clock.compute_hz
        # A block's round trip through HBM's latency bounds how often a ring's slots can turn.
        turning_s = steps * hbm.latency_ps / 10**12 / 2
        stages_s = (computing_s, sum(outer_s), sum(inner_s), turning_s)
        filling_s = (computing_s + outer_s[0] + inner_s[0]) / steps
        draining_s = (outer_s[1] + inner_s[1]) / (row_passes * column_passes)
        adding_s = (tiling.ranges > 1) * 3 * (outer_s[1] + hbm.latency_ps / 10**12)
        return max(stages_s) + filling_s + draining_s + adding_s

    def _passes(self, tiling: Tiling) -> tuple[int, int]:
        rows, columns = tiling.rows.pass_length, tiling.columns.pass_length
        return ceil_div(self._height, rows), ceil_div(self._width, columns)


def _fitting(size_bytes: int, *dtypes: Format) -> int:
    return min(size_bytes // dtype.group_bytes * dtype.group for dtype in dtypes)


def _bytes(elements: int, dtype: Format) -> float:
    return elements * dtype.group_bytes / dtype.group


def _factor_pairs(count: int) -> list[tuple[int, int]]:
    return [(factor, count // factor) for factor in range(1, count + 1) if count % factor == 0]


def _splits(length: int, clusters: int, tiles: int, granule: int, most: int) -> Iterator[Split]:
    """Ever smaller blocks, each the smallest for its number of passes."""
    for _ in range(_SIZES_TRIED):
        if not (block := _even_block(length, clusters * tiles, granule, most)):
            return
        yield Split(clusters, tiles, block, granule)
        most = block * 2 // 3


def _even_block(length: int, sharers: int, granule: int, most: int) -> int:
    """The smallest block that needs no more passes than one of `most`; 0 if none fits."""
    if length <= min(granule, most):
        return length
    if most < granule:
        return 0
    passes = ceil_div(length, sharers * (most - most % granule))
    return round_up(ceil_div(length, sharers * passes), granule)
