"""Chooses how a multiply is cut up. Its guesses only pick a schedule; the emulator times it."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from maiaray.kernels.workspace import MOST_SCALED_ROWS, PADDING_BYTES, Workspace
from maiaray.lang import Format, Int, ceil_div, fp32, minimum, round_up
from maiaray.systems import System

_NEARLY_AS_QUICK = 1.004
"""Among tilings that look this close to the best, the one of fewest instructions is taken."""

_NEARLY_AS_QUICK_IN_A_CHAIN = 1.03
"""There, larger blocks also load further ahead while the operator before ends."""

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
    keeps_left: bool
    """A tile holds the whole depth of its rows, for all of its columns."""


class Problem(NamedTuple):
    """All that a multiply's tiling depends on."""

    height: int
    width: int
    depth: int
    stored: tuple[Format, Format, Format]
    """Of the left operand, the right one and the result, in HBM."""
    left: Format
    right: Format
    """As the tensor unit reads them."""
    transposed: bool
    """Whether the right operand has a row for each output in HBM."""
    column_bytes: int = 0
    """Of biases and scales, which a tile keeps for each column of its sums."""
    rescaled_depth: int = 0
    """Of the blocks in which a tile scales its right operand before it multiplies, if it does."""
    alone: bool = False
    """Each cluster has a multiply of this size to itself."""
    whole_depth: bool = False
    """The clusters may not divide the depth among them."""
    chained: bool = False
    """Its right operand starts to load while earlier operators run."""


class _Slots(NamedTuple):
    """Of a stream's two rings."""

    staged_bytes: int
    held_bytes: int

    def tile_bytes(self, sharing_tiles: int) -> int:
        return min(self.held_bytes, self.staged_bytes // sharing_tiles)


class _Room(NamedTuple):
    system: System
    sums_bytes: int
    activations: _Slots
    weights: _Slots
    results: _Slots


def choose_tiling(space: Workspace, problem: Problem) -> Tiling:
    streams = (space.activations, space.weights, space.results)
    slots = [_Slots(each.staged.slot_bytes, each.held.slot_bytes) for each in streams]
    tiling = _best_tiling(_Room(space.kernel.system, space.sums.slot_bytes, *slots), problem)
    if tiling is None:
        raise space.too_small("one block of a multiply")
    return tiling


@lru_cache(1 << 12)
def _best_tiling(room: _Room, problem: Problem) -> Tiling | None:
    planner = _Planner(room, problem)
    slack = _NEARLY_AS_QUICK_IN_A_CHAIN if problem.chained else _NEARLY_AS_QUICK
    guesses, enough_s = [], math.inf
    for tiling in planner.tilings():
        # Most lose by their arithmetic alone, which is quick to work out.
        steps = planner.steps(tiling)
        if (computing_s := planner.computing_s(tiling, steps)) <= enough_s:
            guesses.append((planner.guess_s(tiling, steps, computing_s), steps, tiling))
            enough_s = min(enough_s, guesses[-1][0] * slack)
    if not guesses:
        return None
    return min((each for each in guesses if each[0] <= enough_s), key=lambda each: each[1::-1])[2]


class _Planner:
    def __init__(self, room: _Room, problem: Problem) -> None:
        self._room, self._problem = room, problem
        self._system = system = room.system
        self._height, self._width, self._depth = problem[:3]
        self._left, self._right, self._out = problem.stored
        wider = max(problem.left, problem.right, key=lambda dtype: dtype.element_bits)
        self._unit_depth: int = getattr(system.tensor, f"depth_{wider.tensor_class or 'bf16'}")
        self._step_latency_cycles = (
            system.tile.dma_latency_cycles + 2 * system.control.local_signal_cycles
        )
        side = system.software.narrow_block * (wider.element_bits < 16)
        self._library = _library_block(side, self._height) if side else None

    def tilings(self) -> Iterator[Tiling]:
        layout, problem = self._system.chip, self._problem
        formats = (self._left, self._right, problem.left, problem.right)
        group = math.lcm(*(each.group for each in formats), problem.rescaled_depth or 1)
        splits = _factor_pairs(1 if problem.alone else layout.clusters)
        for ranges, others in splits[:1] if problem.whole_depth or self._library else splits:
            range_depth = min(round_up(ceil_div(self._depth, ranges), group), self._depth)
            if (ranges - 1) * range_depth >= self._depth:
                continue
            for clusters in _factor_pairs(others):
                for tiles in _factor_pairs(layout.tiles_per_cluster):
                    yield from self._blockings(ranges, range_depth, group, clusters, tiles)

    def _blockings(
        self, ranges: int, depth: int, group: int, clusters: tuple[int, int], tiles: tuple[int, int]
    ) -> Iterator[Tiling]:
        room, unit, problem = self._room, self._system.tensor, self._problem
        result = self._out if ranges == 1 else fp32
        staged_bytes = room.results.staged_bytes // self._system.chip.tiles_per_cluster
        most_sums = min(_fitting(room.sums_bytes, fp32), _fitting(staged_bytes, result))
        left_bytes, right_bytes = (
            room.activations.tile_bytes(tiles[0]),
            room.weights.tile_bytes(tiles[1]),
        )
        lefts, rights = (self._left, problem.left), (self._right, problem.right)
        right_group = 1 if problem.transposed else math.lcm(*(each.group for each in rights))
        column_group = math.lcm(result.group, right_group)
        down, across = self._library or (1, 1)
        down, across = math.lcm(unit.rows, down), math.lcm(unit.columns, column_group, across)
        shallowest = round_up(min(depth, self._unit_depth), group)
        tallest = min(
            most_sums // round_up(min(self._width, across), column_group),
            _fitting(left_bytes, *lefts) // shallowest,
        )
        if self._system.software.quantising_rows and problem.left.element_bits < 16:
            tallest = min(tallest, MOST_SCALED_ROWS)
        for rows in _splits(self._height, clusters[0], tiles[0], down, tallest):
            widest = min(most_sums // rows.block, _fitting(right_bytes, *rights) // shallowest)
            if problem.column_bytes:
                extras_bytes = min(room.activations.tile_bytes(tiles[1]), room.results.held_bytes)
                widest = min(widest, (extras_bytes - PADDING_BYTES) // problem.column_bytes)
            keeps = problem.chained and _fitting(left_bytes // rows.block, *lefts) >= depth
            widest -= widest % column_group
            for columns in _splits(self._width, clusters[1], tiles[1], across, widest):
                deepest = min(
                    _fitting(left_bytes // rows.block, *lefts),
                    _fitting(right_bytes // round_up(columns.block, right_group), *rights),
                )
                whole = math.lcm(self._unit_depth, group)
                for steps in _splits(depth, 1, 1, whole if whole <= deepest else group, deepest):
                    yield Tiling(rows, columns, ranges, depth, steps.block, keeps)

    def steps(self, tiling: Tiling) -> int:
        return math.prod(self._passes(tiling)) * ceil_div(tiling.range_depth, tiling.step_depth)

    def computing_s(self, tiling: Tiling, steps: int) -> float:
        system, rows, columns = self._system, tiling.rows, tiling.columns
        height, width = self._height, self._width
        step_cycles = max(
            ceil_div(tiling.step_depth, self._unit_depth),
            system.tensor.rows
            * system.tensor.columns
            * fp32.group_bytes
            / system.tensor.output_bandwidth_bytes_per_cycle,
        )
        blocks = (
            ceil_div(rows.busiest(height, 1), system.tensor.rows)
            * columns.granules(width)
            * columns.granule
            // system.tensor.columns
        )
        cycles = blocks * step_cycles * tiling.range_depth / tiling.step_depth
        return (cycles + steps * system.tensor.startup_cycles) / system.clock.compute_hz

    def guess_s(self, tiling: Tiling, steps: int, computing_s: float) -> float:
        """The slowest stage of the pipeline, and the time to fill and drain the others."""
        system, rows, columns = self._system, tiling.rows, tiling.columns
        height, width = self._height, self._width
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
        hbm_rate /= system.chip.clusters if self._problem.alone else 1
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
        # A block's round trip through HBM's latency bounds how often a ring's slots can turn.
        turning_s = steps * hbm.latency_ps / 10**12 / 2
        # And a tile's slot is loaded, awaited and multiplied before it is loaded again.
        waiting_s = steps * self._step_latency_cycles / clock.compute_hz
        turning_s = max(turning_s, (inner_s[0] + waiting_s + computing_s) / 2)
        stages_s = (computing_s, sum(outer_s), sum(inner_s), turning_s)
        filling_s = (computing_s + outer_s[0] + inner_s[0]) / steps
        if self._problem.chained and sum(outer_s) == max(stages_s):
            filling_s = 0
        draining_s = (outer_s[1] + inner_s[1]) / (row_passes * column_passes)
        adding_s = (tiling.ranges > 1) * 3 * (outer_s[1] + hbm.latency_ps / 10**12)
        return max(stages_s) + filling_s + draining_s + adding_s

    def _passes(self, tiling: Tiling) -> tuple[int, int]:
        rows, columns = tiling.rows.pass_length, tiling.columns.pass_length
        return ceil_div(self._height, rows), ceil_div(self._width, columns)


def _library_block(side: int, height: int) -> tuple[int, int]:
    """The block that a library of a few fixed kernels takes. It has flatter ones for few rows."""
    rows = min(1 << max((height - 1).bit_length() - 1, 0), side)
    return rows, side if 2 * rows >= side else ceil_div(side, 2)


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
