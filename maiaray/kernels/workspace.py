"""The SRAM that the shipped kernels stream through."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any
from weakref import WeakKeyDictionary

from maiaray.errors import ProgramError
from maiaray.lang import Format, Kernel, Ring, Tensor, fp32

ACTIVATIONS, WEIGHTS, RESULTS = range(3)
"""DMA lanes. With their own, the next operator's weights load while this one's results are due."""

_counts: WeakKeyDictionary[Kernel, int] = WeakKeyDictionary()


@dataclass(frozen=True)
class Stream:
    """A ring in cluster SRAM and one in tile SRAM, with the DMA engines that serve them."""

    kernel: Kernel
    staged: Ring
    held: Ring
    lane: int

    def stage(self, *sources: Tensor) -> list[Tensor]:
        """Bring tensors from HBM into one block of every cluster."""
        blocks = self.staged.next_parts([(source.shape, source.dtype) for source in sources])
        for source, block in zip(sources, blocks, strict=True):
            self.cluster_copy(source, block)
        return blocks

    def fetch(self, *sources: Tensor) -> list[Tensor]:
        """Bring staged tensors into one block of every tile."""
        blocks = self.held.next_parts([(source.shape, source.dtype) for source in sources])
        for source, block in zip(sources, blocks, strict=True):
            self.tile_copy(source, block)
        return blocks

    def fetch_as(self, source: Tensor, dtype: Format, transpose: bool = False) -> Tensor:
        """`fetch` through the reshaper."""
        shape = (*source.shape[:-2], *source.shape[:-3:-1]) if transpose else source.shape
        block = self.held.next(shape, dtype)
        self.tile_copy(source, block, transpose=transpose)
        return block

    def store(self, pieces: Sequence[Tensor], targets: Sequence[Tensor], *where: slice) -> None:
        """Write each cluster's `targets` to HBM. Each tile has the `pieces` that go at `where`."""
        blocks = self.staged.next_parts([(target.shape, target.dtype) for target in targets])
        for piece, block in zip(pieces, blocks, strict=True):
            self.tile_copy(piece, block[where])
        for block, target in zip(blocks, targets, strict=True):
            self.cluster_copy(block, target)

    def tile_bytes(self, sharing_tiles: int) -> int:
        """The most that a tile can take when a cluster's block is divided among that many."""
        return min(self.held.slot_bytes, self.staged.slot_bytes // sharing_tiles)

    def cluster_copy(self, source: Tensor, target: Tensor) -> None:
        cluster = self.kernel.cluster
        cluster.dma[self.lane % cluster.dma_engines].copy(source, target)

    def tile_copy(self, source: Tensor, target: Tensor, **reshaping: Any) -> None:
        tile = self.kernel.tile
        tile.dma[self.lane % tile.dma_engines].copy(source, target, **reshaping)


class Workspace:
    """Kernels share these rings, so one's loads overlap the end of the one before.

    They take the share `sram` of what is free of each tile's and cluster's SRAM.
    """

    def __init__(self, kernel: Kernel, sram: float = 1.0) -> None:
        if not isinstance(sram, int | float) or not 0 < sram <= 1:
            raise ProgramError(f"`sram` is a share above 0 and up to 1, not {sram!r}.")
        self.kernel = kernel
        self._sram = sram
        number = _counts[kernel] = _counts.get(kernel, 0) + 1
        self.suffix = f" #{number}" * (number > 1)
        """Keeps the names of a kernel's several workspaces apart."""

        free_bytes = {True: kernel.tile.free_bytes, False: kernel.cluster.free_bytes}

        def ring(in_tile: bool, name: str, share: Fraction, depth: int) -> Ring:
            unit = kernel.tile if in_tile else kernel.cluster
            words = (
                int(max(free_bytes[in_tile], 0) * share * Fraction(sram))
                // depth
                // fp32.group_bytes
            )
            return unit.ring(
                words, fp32, f"{'tile' if in_tile else 'cluster'} {name}{self.suffix}", depth=depth
            )

        def stream(name: str, lane: int, staged: Fraction, depth: int, held: Fraction) -> Stream:
            return Stream(kernel, ring(False, name, staged, depth), ring(True, name, held, 2), lane)

        self.activations = stream("activations", ACTIVATIONS, Fraction(3, 14), 3, Fraction(1, 6))
        self.weights = stream("weights", WEIGHTS, Fraction(6, 14), 4, Fraction(1, 4))
        self.results = stream("results", RESULTS, Fraction(5, 14), 2, Fraction(1, 6))
        self.sums = ring(True, "sums", Fraction(5, 12), 2)

    def too_small(self, what: str) -> ProgramError:
        share = f", or the share sram={self._sram:g}" * (self._sram < 1)
        share += ", or leave more with the earlier operators' `sram`" * bool(self.suffix)
        return ProgramError(
            f"The SRAM cannot hold {what}. "
            f"Raise tile.sram_capacity or cluster.sram_capacity{share}.",
            kind="overflow",
        )
