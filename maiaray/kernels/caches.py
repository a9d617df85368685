"""Where one sequence's keys and values lie in HBM, and how blocks of them reach the tiles."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

from maiaray.kernels.workspace import Picked, Stream
from maiaray.lang import Format, Int, Tensor, bf16, ceil_div, high, maximum, minimum


class Entry(NamedTuple):
    """What a cache holds for one token of one KV head."""

    key_width: int
    value_width: int
    size_bytes: int
    """In a cluster or a tile, whichever is more."""
    granule: int = 1
    """Blocks begin at multiples of this many tokens."""


class Cache(Protocol):
    def share(self, first: Int, end: Int, part: Int, parts: int) -> tuple["Cache", Int, Int]:
        """One of `parts` shares of those tokens: a cache, with the share's first and end in it.

        It begins within that cache's first granule.
        """

    def unaligned(self) -> "Cache":
        """The same, with blocks that begin and end at any token."""

    def stage(self, stream: Stream, head: Int, start: Int, stop: Int) -> list[Tensor]:
        """Tensors in cluster SRAM, each with a row for every one of those tokens."""

    def fetch(self, stream: Stream, staged: list[Tensor]) -> list[Tensor]:
        """The keys and values in a tile, from its rows of what was staged."""


@dataclass(frozen=True)
class Contiguous:
    """Each is (KV heads, tokens, width)."""

    keys: Tensor
    values: Tensor
    common: Tensor | None = None
    """(tokens, width): the end of every head's key."""

    @property
    def entry(self) -> Entry:
        tensors = [self.keys, self.values, *filter(None, [self.common])]
        widths = [high(each.shape[-1]) for each in tensors]
        sizes = (width * t.dtype.group_bytes for width, t in zip(widths, tensors, strict=True))
        return Entry(sum(widths[::2]), widths[1], sum(sizes))

    def share(self, first: Int, end: Int, part: Int, parts: int) -> tuple[Cache, Int, Int]:
        length = ceil_div(end - first, parts)
        ours = slice(first + part * length, minimum(first + (part + 1) * length, end))
        keys = self.keys[:, ours]
        cache = Contiguous(keys, self.values[:, ours], self.common and self.common[ours])
        return cache, 0, keys.shape[1]

    def unaligned(self) -> "Contiguous":
        return self

    def stage(self, stream: Stream, head: Int, start: Int, stop: Int) -> list[Tensor]:
        common = [self.common[start:stop]] if self.common else []
        return stream.stage(self.keys[head, start:stop], self.values[head, start:stop], *common)

    def fetch(self, stream: Stream, staged: list[Tensor]) -> list[Tensor]:
        if not self.common:
            return stream.fetch(*staged)
        own, values, common = staged
        shapes = [(own.shape[0], own.shape[1] + common.shape[1]), values.shape]
        held = stream.held.next_parts([(shape, own.dtype) for shape in shapes])
        targets = (held[0][:, : own.shape[1]], held[1], held[0][:, own.shape[1] :])
        for source, target in zip(staged, targets, strict=True):
            stream.tile_copy(source, target)
        return held


@dataclass(frozen=True)
class Paged:
    """The sequence's n-th page is `pool[pages[n] + first_page]`."""

    pool: Tensor
    """(pages, tokens in a page, KV heads, 2, width). With 1 for the 2, values begin the keys."""
    pages: Tensor
    first_page: Int
    value_width: int
    regions: int = 1
    """The pool's equal parts. Page n lies in the one nearest to cluster n modulo their count."""
    whole_pages: bool = True
    """One gather brings all of a block's pages. Otherwise each page's part has its own."""

    @staticmethod
    def entry_of(pool: Tensor, value_width: int) -> Entry:
        _, tokens, _, halves, width = map(high, pool.shape)
        held_bytes = halves * width * _held(pool.dtype).group_bytes
        stored_bytes = high(pool[:1, 0, 0].size_bytes)
        return Entry(width, value_width, max(held_bytes, stored_bytes), tokens)

    def share(self, first: Int, end: Int, part: Int, parts: int) -> tuple[Cache, Int, Int]:
        size = high(self.pool.shape[1])
        opening, closing = first // size, ceil_div(end, size)
        own = opening + (part - opening) % parts
        cache = replace(self, pages=self.pages[own:closing:parts])
        count = cache.pages.shape[0]
        unfilled = (own + (count - 1) * parts == closing - 1) * (closing * size - end)
        if self.regions > 1 and parts > 1:
            length = high(self.pool.shape[0]) // self.regions
            start = part * self.regions // parts * length
            near = self.pool[start : start + length]
            cache = replace(cache, pool=near, first_page=self.first_page - start, regions=1)
        skipped = (own == opening) * (first - opening * size)
        return cache, skipped, maximum(count * size - unfilled, 0)

    def unaligned(self) -> "Paged":
        return replace(self, whole_pages=False)

    def stage(self, stream: Stream, head: Int, start: Int, stop: Int) -> list[Tensor]:
        size, pool = high(self.pool.shape[1]), self.pool[:, :, head]
        pages = self.pages[start // size : ceil_div(stop, size)]
        if self.whole_pages:
            (block,) = stream.stage(Picked(pool, pages, -self.first_page))
            return [block.reshape(block.shape[0] * size, *block.shape[2:])[: stop - start]]
        block = stream.staged.next((maximum(stop - start, 0), *pool.shape[2:]), pool.dtype)
        for page in stream.kernel.loop(pages.shape[0]):
            base = (start // size + page) * size
            part = pool[:, maximum(start - base, 0) : stop - base]
            target = block[None, maximum(base - start, 0) :][:, : part.shape[1]]
            stream.cluster_dma.gather(
                part, pages[page, None], target, first_row=-self.first_page, fill=True
            )
        return [block]

    def fetch(self, stream: Stream, staged: list[Tensor]) -> list[Tensor]:
        held = stream.fetch_as(staged[0], _held(self.pool.dtype))
        return [held[:, 0], held[:, -1, : self.value_width]]


def _held(stored: Format) -> Format:
    """Values are summed over tokens, and MX blocks would have to run that way."""
    return bf16 if stored.group > 1 else stored
