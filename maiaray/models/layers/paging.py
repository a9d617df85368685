"""The pages of the KV cache: how many a chip has, and which of them each sequence holds.

Every layer has a run of pages in each HBM region. Full layers share one page table, and windowed
layers another, from which a sequence gives back what has left the window.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from maiaray.lang import ceil_div

FULL, WINDOWED = KINDS = range(2)


@dataclass(frozen=True)
class Paging:
    page_tokens: int
    window: int
    regions: int
    readers: int
    """Page n of a sequence is read by cluster n modulo this, and lies in that one's region."""
    longest: int = 1
    """The most tokens in a sequence."""
    pages: tuple[int, ...] = (0, 0)
    """For a layer of each kind, in each region."""

    @property
    def table_width(self) -> int:
        return ceil_div(self.longest, self.page_tokens)

    @property
    def block_tokens(self) -> int:
        """A block is a page for each reader, so all regions fill alike."""
        return self.page_tokens * self.readers

    @property
    def block_pages(self) -> int:
        """In each region."""
        return self.readers // self.regions

    def first_pages(self, windowed: Sequence[bool]) -> list[int]:
        """Where those layers' runs begin in a region, and then the region's length."""
        return [0, *accumulate(self.pages[kind] for kind in windowed)]

    def pages_for(self, lengths: Iterable[int], chunk: int) -> tuple[int, ...]:
        """Enough for sequences that grow to those lengths, by at most `chunk` tokens a step."""
        seen = ceil_div(self.window + chunk - 2, self.page_tokens) + 1
        totals = [0, 0]
        for length, count in Counter(lengths).items():
            whole = ceil_div(length, self.page_tokens)
            for kind, pages in enumerate((whole, min(whole, seen))):
                totals[kind] += count * ceil_div(pages, self.readers) * self.block_pages
        return tuple(totals)

    def oldest_needed(self, kind: int, position: int) -> int:
        """The first token that the one at `position` sees."""
        return max(position - self.window + 1, 0) if kind == WINDOWED else 0


class PageTables:
    """Of one attention group. Its chips all use the same pages."""

    def __init__(self, paging: Paging) -> None:
        self._paging = paging
        self._kinds = KINDS[: 1 + bool(paging.window)]
        self._held: dict[tuple[int, int], dict[int, int]] = {}

    @cached_property
    def _free(self) -> list[list[list[int]]]:
        regions = range(self._paging.regions)
        return [[list(range(count))[::-1] for _ in regions] for count in self._paging.pages]

    def extend(self, sequence: int, position: int, stop: int) -> None:
        """Hold the pages for what the token at `position` sees, and for all up to `stop`."""
        size = self._paging.page_tokens
        for kind in self._kinds:
            held = self._held.setdefault((sequence, kind), {})
            first = self._paging.oldest_needed(kind, position) // size
            self._release(kind, held, [page for page in held if page < first])
            for page in range(max(first, max(held, default=-1) + 1), ceil_div(stop, size)):
                held[page] = self._free[kind][self._region(page)].pop()

    def assign(self, sequence: int, blocks: Sequence[int]) -> None:
        """In place of `extend`, for a caller that knows which blocks are free."""
        readers, each = self._paging.readers, self._paging.block_pages
        pages = range(min(len(blocks) * readers, self._paging.table_width))
        for kind in self._kinds:
            self._held[sequence, kind] = {n: blocks[n // readers] * each + n % each for n in pages}

    def release(self, sequence: int) -> None:
        for kind in self._kinds:
            held = self._held.pop((sequence, kind), {})
            self._release(kind, held, list(held))

    def table(self, sequence: int, kind: int, region_pages: int) -> NDArray[np.int32]:
        """Each page's place in a chip's pool, counted from its layer's first."""
        table = np.zeros(self._paging.table_width, np.int32)
        for page, own in self._held.get((sequence, kind), {}).items():
            table[page] = self._region(page) * region_pages + own
        return table

    def slots(
        self, sequence: int, kind: int, region_pages: int, tokens: range
    ) -> NDArray[np.int32]:
        """The same for single tokens."""
        pages, places = np.divmod(np.array(tokens, np.int32), self._paging.page_tokens)
        return self.table(sequence, kind, region_pages)[pages] * self._paging.page_tokens + places

    def _region(self, page: int) -> int:
        return page % self._paging.readers * self._paging.regions // self._paging.readers

    def _release(self, kind: int, held: dict[int, int], pages: list[int]) -> None:
        for page in pages:
            self._free[kind][self._region(page)].append(held.pop(page))
