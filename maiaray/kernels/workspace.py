"""The SRAM that the shipped kernels stream through."""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

from maiaray.errors import ProgramError
from maiaray.lang import Kernel, Ring, Tensor, fp32

ACTIVATIONS, WEIGHTS, RESULTS = range(3)
"""DMA lanes. With their own, the next operator's weights load while this one's results are due."""


@dataclass(frozen=True)
class Stream:
    """A ring in cluster SRAM and one in tile SRAM, with the DMA engines that serve them."""

    kernel: Kernel
    staged: Ring
    held: Ring
    lane: int

    def stage(self, *sources: Tensor) -> list[Tensor]:
        """Bring tensors from HBM into one block of every cluster."""
        cluster = self.kernel.cluster
        blocks = self.staged.next_parts([(source.shape, source.dtype) for source in sources])
        for source, block in zip(sources, blocks, strict=True):
            cluster.dma[self.lane % cluster.dma_engines].copy(source, block)
        return blocks

    def fetch(self, *sources: Tensor) -> list[Tensor]:
        """Bring staged tensors into one block of every tile."""
        blocks = self.held.next_parts([(source.shape, source.dtype) for source in sources])
        for source, block in zip(sources, blocks, strict=True):
            self._tile_copy(source, block)
        return blocks

    def store(self, pieces: Sequence[Tensor], targets: Sequence[Tensor], *where: slice) -> None:
        """Write each cluster's `targets` to HBM. Each tile has the `pieces` that go at `where`."""
        cluster = self.kernel.cluster
        blocks = self.staged.next_parts([(target.shape, target.dtype) for target in targets])
        for piece, block in zip(pieces, blocks, strict=True):
            self._tile_copy(piece, block[where])
        for block, target in zip(blocks, targets, strict=True):
            cluster.dma[self.lane % cluster.dma_engines].copy(block, target)

    def tile_bytes(self, sharing_tiles: int) -> int:
        """The most that a tile can take when a cluster's block is divided among that many."""
        return min(self.held.slot_bytes, self.staged.slot_bytes // sharing_tiles)

    def _tile_copy(self, source: Tensor, target: Tensor) -> None:
        tile = self.kernel.tile
        tile.dma[self.lane % tile.dma_engines].copy(source, target)


class Workspace:
    """Kernels share these rings, so one's loads overlap the end of the one before."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel

        def ring(in_tile: bool, name: str, share: Fraction, depth: int) -> Ring:
            unit = kernel.tile if in_tile else kernel.cluster
            words = int(unit.capacity_bytes * share) // depth // fp32.group_bytes
            return unit.ring(words, fp32, f"{'tile' if in_tile else 'cluster'} {name}", depth=depth)

        def stream(name: str, lane: int, staged: Fraction, depth: int, held: Fraction) -> Stream:
            return Stream(kernel, ring(False, name, staged, depth), ring(True, name, held, 2), lane)

        self.activations = stream("activations", ACTIVATIONS, Fraction(3, 14), 3, Fraction(1, 6))
        self.weights = stream("weights", WEIGHTS, Fraction(6, 14), 4, Fraction(1, 4))
        self.results = stream("results", RESULTS, Fraction(5, 14), 2, Fraction(1, 6))
        self.sums = ring(True, "sums", Fraction(5, 12), 2)


def too_small(what: str) -> ProgramError:
    return ProgramError(
        f"The SRAM cannot hold {what}. Raise tile.sram_capacity or cluster.sram_capacity."
    )
