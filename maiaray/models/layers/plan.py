"""All that a chip's program depends on. Chips with equal plans share one."""

import math
from dataclasses import dataclass

from maiaray.kernels.attention import HeadGroups
from maiaray.lang import ceil_div
from maiaray.models.layers.paging import Paging
from maiaray.models.layers.weight_layout import WeightLayout
from maiaray.models.parallel.layout import Layout
from maiaray.models.replacing.files import Replacement
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.quantisation import Quantisation


@dataclass(frozen=True)
class Shape:
    """What differs from chip to chip in a pool."""

    first: bool
    last: bool
    """Among the stages."""
    windowed: tuple[bool, ...]
    sparse: tuple[bool, ...]
    """For each of its layers."""
    groups: tuple[HeadGroups, ...]
    experts: int
    holdings: tuple[tuple[str, WeightLayout], ...]

    @property
    def heads(self) -> int:
        return sum(group.kv_heads * group.size for group in self.groups)

    @property
    def kv_heads(self) -> int:
        return sum(group.kv_heads for group in self.groups)

    @property
    def weight_bytes(self) -> int:
        return sum(holding.size_bytes for _, holding in self.holdings)

    @property
    def pinned_bytes(self) -> int:
        return sum(each.pinned * each.parts * each.part_bytes for _, each in self.holdings)


@dataclass(frozen=True)
class Plan:
    """What a pool's chips have in common."""

    config: ModelSpec
    layout: Layout
    first_rank: int
    """Of the pool, within the job."""
    narrowing: Quantisation
    paging: Paging
    replacements: tuple[Replacement, ...] = ()

    def cache_shape(self, shape: Shape) -> tuple[int, ...]:
        pages = self.paging.regions * self.paging.first_pages(shape.windowed)[-1]
        return (pages, self.paging.page_tokens, shape.kv_heads, *self.config.kv_entry)

    def kv_bytes(self, shape: Shape) -> int:
        *leading, width = self.cache_shape(shape)
        dtype = self.narrowing.kv
        return math.prod(leading) * ceil_div(width, dtype.group) * dtype.group_bytes
