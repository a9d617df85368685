"""Sums on a few tiles, from HBM to HBM, double-buffered.

Every semaphore here joins one queue to one other. Inferred waits would make all tiles take part
in every sum, which a ring of a thousand steps cannot afford.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from maiaray.errors import ProgramError
from maiaray.kernels.workspace import nth
from maiaray.lang import Int, Kernel, Semaphore, Tensor, Value, ceil_div, fp32, high, int32, uint32

Fold = Callable[[Value, int], Value]

_SLOTS = 2
_TILE_CYCLES = 256
"""Cycles of loading per tile. With fewer, another tile saves too little; with more, it stalls."""
_FEW_TILES = 8
"""These join at half that load, since each shortens a small sum by a noticeable step."""
_TILE_TO_NETWORK_RATE = 6
"""Each byte that arrives is moved about three times, and a tile's DMA is busy half of the time."""


class Workers(NamedTuple):
    clusters: int
    tiles: int
    """In each cluster."""


class Adder:
    def __init__(self, kernel: Kernel, sram: float) -> None:
        self._kernel = kernel
        cluster, tile, system = kernel.cluster, kernel.tile, kernel.system
        self._staging, self._holding = (
            unit.ring(int(unit.capacity_bytes * sram) // 8 * 2, fp32, depth=1)
            for unit in (cluster, tile)
        )
        self._free = cluster.semaphore("sum's slot free", initial=1, count=_SLOTS)
        self._staged, self._returned = (
            cluster.semaphore(each, count=tile.count) for each in ("terms staged", "sum returned")
        )
        self._loaded, self._summed = tile.semaphore("terms loaded"), tile.semaphore("summed")
        network_rate = system.nic.count * system.fabric.link_bandwidth_bytes_per_s
        tile_rate = system.tile.dma_bandwidth_bytes_per_cycle * system.clock.compute_hz
        self._most_tiles = max(round(_TILE_TO_NETWORK_RATE * network_rate / tile_rate), 1)
        self._tile_bytes = _TILE_CYCLES * system.tile.dma_bandwidth_bytes_per_cycle
        self._loading = cluster.dma[0]
        self._storing = cluster.dma[cluster.dma_engines - 1]
        self._sums = 0

    def workers(self, term_bytes: int) -> Workers:
        few = min(ceil_div(2 * term_bytes, self._tile_bytes), _FEW_TILES)
        tiles = min(max(ceil_div(term_bytes, self._tile_bytes), few, 1), self._most_tiles)
        clusters = min(tiles, self._kernel.cluster.count)
        most = self._most_tiles // clusters
        return Workers(clusters, min(ceil_div(tiles, clusters), most, self._kernel.tile.count))

    @contextmanager
    def between(self, go: Semaphore, done: Semaphore) -> Iterator[None]:
        """The body's sums start after `go`. `done` is given when they are in HBM."""
        self._loading.sync(wait=go)
        yield
        self._storing.sync(signal=done)

    def add(
        self,
        workers: Workers,
        fold: Fold,
        terms: Sequence[Tensor],
        out: Tensor,
        bounds: tuple[Semaphore, Semaphore] | None = None,
    ) -> None:
        """Each term is (count, rows, columns), and `out` (rows, columns). For `workers` only.

        `bounds` are as in `between`, which costs two more instructions.
        """
        kernel = self._kernel
        cluster, tile, dtype = kernel.cluster, kernel.tile, out.dtype
        count = sum(high(term.shape[0]) for term in terms)
        staging, holding = (
            ring.next((_SLOTS, ring.slot_bytes // _SLOTS // dtype.group_bytes), dtype).manual()
            for ring in (self._staging, self._holding)
        )
        most = min(high(holding.shape[1]), high(staging.shape[1]) // workers.tiles) // (count + 1)
        if most < 1:
            raise ProgramError(f"The group's `sram` cannot hold {count} terms.", kind="overflow")
        height, width = (max(high(length), 1) for length in out.shape)
        tiles = workers.clusters * workers.tiles
        each = ceil_div(height * width, tiles * ceil_div(height * width, tiles * most))
        by_rows = width <= each
        block = (each // width, width) if by_rows else (1, each)
        span = (block[0] * workers.tiles, width) if by_rows else (1, each * workers.tiles)
        across = ceil_div(width, span[1])
        mine = nth(tile.index * by_rows, block[0]), nth(tile.index * (not by_rows), block[1])
        iterations = ceil_div(ceil_div(height, span[0]) * across, workers.clusters)
        self._sums += 1
        for iteration in kernel.loop(iterations):
            item = iteration * workers.clusters + cluster.index
            slot = (iteration + self._sums) % _SLOTS
            ours = nth(item // across, span[0]), nth(item % across, span[1])
            staged = _view(staging[slot], count + 1, span, out[ours].shape)
            go = [bounds[0].take(iteration == 0)] if bounds else []
            self._stage(
                [term[(..., *ours)] for term in terms], staged, workers, [self._free[slot], *go]
            )
            with kernel.when(tile.index < workers.tiles):
                piece = staged[(..., *mine)]
                self._sum(fold, piece, _view(holding[slot], count + 1, block, piece.shape[1:]))
            for other in kernel.loop(workers.tiles - 1):
                self._storing.sync(wait=self._returned[other + 1])
            done = [bounds[1].give(iteration == iterations - 1)] if bounds else []
            self._storing.copy(
                staged[count], out[ours], wait=self._returned[0], signal=[self._free[slot], *done]
            )

    def _stage(
        self, terms: Sequence[Tensor], staged: Tensor, workers: Workers, waits: list[Any]
    ) -> None:
        first = 0
        for number, term in enumerate(terms):
            end = first + high(term.shape[0])
            self._loading.copy(
                term,
                staged[first:end],
                wait=waits * (number == 0),
                signal=[self._staged[0]] * (number == len(terms) - 1),
            )
            first = end
        for other in self._kernel.loop(workers.tiles - 1):
            self._loading.sync(signal=self._staged[other + 1])

    def _sum(self, fold: Fold, piece: Tensor, held: Tensor) -> None:
        """In both, the sum follows its terms."""
        tile, dtype = self._kernel.tile, held.dtype
        tile.dma[0].copy(piece[:-1], held[:-1], wait=self._staged[tile.index], signal=self._loaded)
        tile.vector.run(
            lambda terms: fold(terms, 0),
            held[:-1],
            held[-1:],
            precision=(uint32 if dtype is uint32 else int32) if dtype.is_integer else fp32,
            wait=self._loaded,
            signal=self._summed,
        )
        storing = tile.dma[tile.dma_engines - 1]
        storing.copy(held[-1], piece[-1], wait=self._summed, signal=self._returned[tile.index])


def _view(memory: Tensor, count: int, room: tuple[int, int], shape: Sequence[Int]) -> Tensor:
    return memory[: count * room[0] * room[1]].reshape(count, *room)[:, : shape[0], : shape[1]]
