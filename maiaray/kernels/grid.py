"""Work laid out as a grid, and how to cut it into blocks.

The guesses here only pick a schedule; the emulator times it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain
from typing import NamedTuple

from maiaray.kernels.workspace import PADDING_BYTES, Stream, Workspace
from maiaray.lang import Format, Int, Tensor, ceil_div, high, maximum, round_up

OPERAND_AXES = 4
"""The most that an instruction's operand has."""

_ROW_COST_BYTES = 32
"""Counted for each row of a block, so that among equal cuts the one with long rows is taken."""
_LEAST_BLOCK_CYCLES = 8
_BLOCKS_PER_TILE = 4
"""Cutting finer than this hides no more of the first load and the last store."""

Sizes = tuple[int, ...]


class Reach(NamedTuple):
    """Point i of a grid's `axis` touches `size` elements of a tensor's, from `i * stride - pad`."""

    axis: int
    size: int = 1
    stride: int = 1
    pad: int = 0

    def span(self, first: Int, points: int) -> slice:
        start = first * self.stride - self.pad
        stop = start + (points - 1) * self.stride + self.size
        return slice(maximum(start, 0), stop)


@dataclass(frozen=True)
class GridTensor:
    """A tensor in HBM, and what each point of the grid touches of it."""

    tensor: Tensor
    reaches: Sequence[Reach | None]
    """For each of its axes. None is the whole axis."""
    held: Format | None = None
    """Its format in a tile, if that is another."""
    transpose: bool = False
    """Whether a tile has its last two axes swapped."""

    @property
    def indexed(self) -> int:
        """How many leading axes are taken one index at a time, and are gone from its blocks."""
        return max(len(self.reaches) - OPERAND_AXES, 0)

    def extents(self, block: Sizes) -> list[int]:
        return [
            high(length)
            if reach is None
            else min(
                high(length), block[reach.axis] * reach.stride + max(reach.size - reach.stride, 0)
            )
            for length, reach in zip(self.tensor.shape, self.reaches, strict=True)
        ]

    def staged_bytes(self, block: Sizes) -> int:
        return _size_bytes(self.extents(block), self.tensor.dtype)

    def held_bytes(self, block: Sizes) -> int:
        extents = self.extents(block)
        if self.transpose:
            extents[-2:] = extents[:-3:-1]
        return _size_bytes(extents, self.held or self.tensor.dtype)

    def moved_bytes(self, block: Sizes) -> int:
        extents = self.extents(block)
        return _size_bytes(extents, self.tensor.dtype) + math.prod(extents[:-1]) * _ROW_COST_BYTES


@dataclass(frozen=True)
class Grid:
    """Every output has a `Reach` along each axis of the grid but a summed one."""

    what: str
    """The least block, as an error names it."""
    lengths: Sizes
    inputs: Sequence[GridTensor]
    outputs: Sequence[GridTensor]
    weights: Sequence[GridTensor] = ()
    """Further inputs, which have rings of their own."""
    summed: bool = False
    """A tile walks the whole of the last axis, while it keeps its block of the outputs."""
    single: Sequence[int] = ()
    """Axes on which a block has one point."""
    multiples: Mapping[int, int] = field(default_factory=dict)
    """By axis: what a block should be a multiple of, if that fits."""
    cycles: Callable[[Sizes], float] = lambda block: 0
    """Roughly what computing a block takes."""

    @property
    def parts(self) -> list[GridTensor]:
        return [*self.inputs, *self.weights, *self.outputs]


class Cut(NamedTuple):
    block: Sizes
    """What a tile takes at a time."""
    tiles: Sizes
    """How many of a cluster's tiles lie along each axis."""
    spare_axis: int
    """Along which any other tiles lie, past the end of their cluster's block."""


def choose_cut(space: Workspace, grid: Grid) -> Cut:
    """Shrink the block step by step where that costs least, and take the best that fits."""
    planner = _Planner(space, grid)
    chip = space.kernel.system.chip
    plenty = _BLOCKS_PER_TILE * chip.clusters * chip.tiles_per_cluster
    best: tuple[float, Cut] | None = None
    block: Sizes | None = planner.largest
    while block is not None:
        if not (crowded := planner.crowded(block)):
            for tiles in planner.spreads(block):
                guess = planner.guess_cycles(block, tiles)
                if best is None or guess < best[0]:
                    best = guess, Cut(block, tiles, planner.dealt[0])
            if planner.count(block) >= plenty or planner.cycles(block) < _LEAST_BLOCK_CYCLES:
                break
        block = planner.shrunk(block, crowded)
    if best is None:
        raise space.too_small(grid.what)
    return best[1]


class _Planner:
    def __init__(self, space: Workspace, grid: Grid) -> None:
        self._space, self._grid = space, grid
        system = space.kernel.system
        self._granules = [1] * len(grid.lengths)
        for part in grid.parts:
            held = part.held or part.tensor.dtype
            for axis, dtype in ((-1, part.tensor.dtype), (-2 if part.transpose else -1, held)):
                if reach := part.reaches[axis]:
                    group = dtype.group // math.gcd(dtype.group, reach.stride)
                    self._granules[reach.axis] = math.lcm(self._granules[reach.axis], group)
        leading = chain.from_iterable(part.reaches[: part.indexed] for part in grid.parts)
        indexed = {reach.axis for reach in leading if reach}
        self.dealt = [a for a in range(len(grid.lengths) - grid.summed) if a not in indexed]
        self.largest = tuple(
            1 if axis in indexed or axis in grid.single else round_up(length, self._granules[axis])
            for axis, length in enumerate(grid.lengths)
        )
        self._tile_rate = min(
            system.tile.dma_bandwidth_bytes_per_cycle,
            system.noc.cluster_bandwidth_bytes_per_cycle / system.chip.tiles_per_cluster,
        )
        hbm, hz = system.hbm, system.clock.compute_hz
        self._hbm_rate = hbm.bandwidth_bytes_per_s * hbm.efficiency_ppm / 10**6 / hz
        self._latency_cycles = hbm.latency_ps * hz / 10**12

    def crowded(self, block: Sizes) -> list[GridTensor]:
        """The parts in the rings that this block overflows."""
        space, grid, tiles = self._space, self._grid, self._space.kernel.tile.count

        def overflows(parts: Sequence[GridTensor], stream: Stream, held_bytes: int) -> bool:
            padding = PADDING_BYTES * len(parts)
            return (
                sum(part.held_bytes(block) for part in parts) + padding > held_bytes
                or sum(part.staged_bytes(block) for part in parts) * tiles + padding
                > stream.staged.slot_bytes
            )

        rings = (
            (grid.inputs, space.activations, space.activations.held.slot_bytes),
            (grid.weights, space.weights, space.weights.held.slot_bytes),
            (grid.outputs, space.results, space.sums.slot_bytes),
        )
        return [part for ring in rings if overflows(*ring) for part in ring[0]]

    def shrunk(self, block: Sizes, crowded: Sequence[GridTensor]) -> Sizes | None:
        axes = {reach.axis for part in crowded for reach in part.reaches if reach}
        choices = []
        before = self._work(block)
        for axis in sorted(axes) if crowded else self.dealt:
            if size := self._next_size(axis, block[axis]):
                smaller = (*block[:axis], size, *block[axis + 1 :])
                price = math.log(self._work(smaller) / before) / math.log(block[axis] / size)
                choices.append((price, axis, smaller))
        return min(choices)[2] if choices else None

    def spreads(self, block: Sizes) -> Iterator[Sizes]:
        def deal(axis: int, tiles: int) -> Iterator[Sizes]:
            if axis == len(block):
                yield ()
                return
            most = ceil_div(self._grid.lengths[axis], block[axis]) if axis in self.dealt else 1
            counts = {min(tiles // others, most) for others in range(1, tiles + 1)}
            for count in [max(counts)] if axis == self.dealt[-1] else sorted(counts, reverse=True):
                yield from ((count, *rest) for rest in deal(axis + 1, tiles // count))

        return deal(0, self._space.kernel.tile.count)

    def count(self, block: Sizes) -> int:
        """How many blocks of the outputs there are."""
        return math.prod(map(ceil_div, self._grid.lengths[: len(block) - self._grid.summed], block))

    def cycles(self, block: Sizes) -> float:
        """What one tile takes to load, compute and store a block of the outputs."""
        return self._steps(block) * self._grid.cycles(block) + self._bytes(block) / self._tile_rate

    def guess_cycles(self, block: Sizes, tiles: Sizes) -> float:
        """The slowest stage of the pipeline, and the time to fill the others."""
        system, steps = self._space.kernel.system, self._steps(block)
        span = tuple(size * count for size, count in zip(block, tiles, strict=True))
        spans, clusters = self.count(span), system.chip.clusters
        rate = min(system.noc.port_bandwidth_bytes_per_cycle, self._hbm_rate / min(spans, clusters))
        stages = (
            self._bytes(span) / rate,
            self._bytes(block) / self._tile_rate,
            steps * self._grid.cycles(block),
            steps * self._latency_cycles / 2,
        )
        return ceil_div(spans, clusters) * max(stages) + (sum(stages) - max(stages)) / steps

    def _steps(self, block: Sizes) -> int:
        return ceil_div(self._grid.lengths[-1], block[-1]) if self._grid.summed else 1

    def _bytes(self, block: Sizes) -> int:
        grid = self._grid
        loaded = sum(part.moved_bytes(block) for part in (*grid.inputs, *grid.weights))
        return self._steps(block) * loaded + sum(part.moved_bytes(block) for part in grid.outputs)

    def _work(self, block: Sizes) -> float:
        """The cycles for each point of the grid, as if no block were short."""
        points = math.prod(map(min, block, self._grid.lengths)) * self._steps(block)
        return self.cycles(block) / points

    def _next_size(self, axis: int, size: int) -> int:
        """An even cut into about a quarter more blocks; 0 if there is none."""
        length, granule = self._grid.lengths[axis], self._granules[axis]
        if size > (wanted := math.lcm(granule, self._grid.multiples.get(axis, 1))):
            granule = wanted
        even = round_up(ceil_div(length, ceil_div(length, size) * 5 // 4 + 1), granule)
        return min(even, (size - 1) // granule * granule)


def _size_bytes(extents: Sequence[int], dtype: Format) -> int:
    return math.prod(extents[:-1]) * ceil_div(extents[-1], dtype.group) * dtype.group_bytes
