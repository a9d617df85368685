"""The pages of the KV cache: how many a chip has, and where a sequence's blocks lie among them.

Every layer has a run of pages in each HBM region. The layers of a cache group share a block table.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from maiaray.lang import ceil_div
from maiaray.models.spec.cache import CacheSpec


@dataclass(frozen=True)
class Paging:
    page_tokens: int
    groups: tuple[CacheSpec, ...]
    regions: int
    readers: int
    """Page n of a sequence is read by cluster n modulo this, and lies in that one's region."""
    blocks: tuple[int, ...]
    """For each cache group."""
    longest: int = 1
    """The most tokens in a sequence."""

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

    @property
    def pages(self) -> list[int]:
        """For a layer of each cache group, in each region."""
        return [each * self.block_pages for each in self.blocks]

    def blocks_for(self, lengths: Iterable[int], chunk: int) -> tuple[int, ...]:
        """Enough for sequences that grow to those lengths, by at most `chunk` tokens a step."""
        totals = [0] * len(self.groups)
        for length, count in Counter(lengths).items():
            whole = ceil_div(length, self.page_tokens)
            for group, window in enumerate(each.window for each in self.groups):
                seen = ceil_div(window + chunk - 2, self.page_tokens) + 1 if window else whole
                totals[group] += count * ceil_div(min(whole, seen), self.readers)
        return tuple(totals)

    def page_table(self, blocks: Sequence[int], region_pages: int) -> NDArray[np.int32]:
        """The place of each of a sequence's pages in a chip's cache, from its layer's first."""
        regions, places = np.divmod(np.arange(self.readers, dtype=np.int32), self.block_pages)
        firsts = np.array(blocks, np.int32)[:, None] * self.block_pages
        return np.ravel(firsts + regions * region_pages + places)[: self.table_width]

    def slots(self, page_table: NDArray[np.int32], tokens: range) -> NDArray[np.int32]:
        """The same for single tokens."""
        pages, places = np.divmod(np.array(tokens, np.int32), self.page_tokens)
        return page_table[pages] * self.page_tokens + places
