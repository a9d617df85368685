"""All that a chip's program depends on. Chips with equal plans share one."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from maiaray.kernels.attention import HeadGroups
from maiaray.lang import Format, bf16, ceil_div, fp32, round_up
from maiaray.models.parallel.layout import Layout, Number, Place
from maiaray.models.parallel.placement import ExpertPlacement
from maiaray.models.replacing.files import Replacement
from maiaray.models.spec.layer import LayerSpec
from maiaray.models.spec.model import ModelSpec
from maiaray.models.spec.quantisation import Quantisation
from maiaray.models.spec.schemes import QuantScheme
from maiaray.models.stage.paging import Paging

Buffers = dict[str, tuple[tuple[int, ...], Format]]


class WeightLayout(NamedTuple):
    """A stack in HBM: (parts, length, part_rows, columns). Vectors are matrices of one row."""

    length: int
    rows: int
    columns: int
    scheme: QuantScheme
    parts: int = 1
    """With several, each cluster multiplies by its own run of the rows."""
    block: tuple[int, int] | None = None
    """The rows by columns for which the chip keeps a scale."""
    biased: bool = False
    pinned: int = 0
    """How many of the matrices also lie in cluster SRAM."""
    factors: int = 1
    """Matrices in each, such as a gate and `up`. A part has the same rows of each in turn."""
    granule: int = 1
    """Parts begin at multiples of this many rows."""

    @property
    def dtype(self) -> Format:
        return self.scheme.dtype

    @property
    def part_rows(self) -> int:
        """Of all factors."""
        granule = math.lcm(self.block[0] if self.block else 1, self.granule)
        return self.factors * round_up(ceil_div(self.rows, self.parts * self.factors), granule)

    @property
    def part_bytes(self) -> int:
        return self.part_rows * ceil_div(self.columns, self.dtype.group) * self.dtype.group_bytes

    def buffers(self, name: str) -> Buffers:
        """The weights, and then any scales and any bias."""
        leading, rows = (self.parts, self.length), self.part_rows
        buffers: Buffers = {f"{name} weights": ((*leading, rows, self.columns), self.dtype)}
        if self.block:
            blocks = (rows // self.block[0], self.columns // self.block[1])
            buffers[f"{name} scales"] = ((*leading, *blocks), fp32)
        if self.biased:
            buffers[f"{name} biases"] = ((*leading, 1, rows), bf16)
        return buffers

    @property
    def size_bytes(self) -> int:
        _, *extras = self.buffers("").values()
        own = self.parts * self.length * self.part_bytes
        return own + sum(math.prod(shape) * dtype.group_bytes for shape, dtype in extras)


@dataclass(frozen=True)
class Shape:
    """What differs from chip to chip in a pool."""

    first: bool
    last: bool
    """Among the stages."""
    layers: tuple[LayerSpec, ...] = field(hash=False)
    cache_groups: tuple[int | None, ...]
    """Of each of its layers."""
    head_groups: tuple[tuple[HeadGroups, ...], ...]
    """By cache group."""
    experts: int
    weights: tuple[tuple[str, WeightLayout], ...]

    def heads(self, group: int) -> int:
        return sum(each.kv_heads * each.size for each in self.head_groups[group])

    def kv_heads(self, group: int) -> int:
        return sum(each.kv_heads for each in self.head_groups[group])

    @property
    def weight_bytes(self) -> int:
        return sum(each.size_bytes for _, each in self.weights)

    @property
    def pinned_bytes(self) -> int:
        return sum(each.pinned * each.parts * each.part_bytes for _, each in self.weights)


@dataclass(frozen=True)
class PoolPlan:
    """What a pool's chips have in common."""

    config: ModelSpec
    layout: Layout
    first_rank: int
    """Of the pool, within the job."""
    quantisation: Quantisation
    placement: ExpertPlacement
    paging: Paging
    replacements: tuple[Replacement, ...] = ()
    fuses: bool = True
    """Kernels store their results as the next one reads them. A GPU's stack does not."""
    prefix: str = ""
    """Of the names of what stays on the chips, which a draft model shares with the model."""

    def kv_turn(self, place: Place[Number]) -> Number:
        """The positions whose KV that chip holds, modulo the `shards`."""
        cp = self.layout.cp
        return place.tp % (self.paging.shards // cp) * cp + place.cp

    def first_pages(self, shape: Shape) -> list[int]:
        """Where each layer's run of pages begins, in each region of its buffer."""
        buffers, pages, firsts = self.config.cache_buffers, self.paging.pages, []
        used = dict.fromkeys(buffers, 0)
        for group in shape.cache_groups:
            firsts.append(0 if group is None else used[buffers[group]])
            if group is not None:
                used[buffers[group]] += pages[group]
        return firsts

    def region_pages(self, shape: Shape, group: int) -> int:
        """In each region of the buffer that holds that cache group."""
        buffers = self.config.cache_buffers
        return sum(
            shape.cache_groups.count(other) * pages
            for other, pages in enumerate(self.paging.pages)
            if buffers[other] == buffers[group]
        )

    def cache_shape(self, shape: Shape, group: int) -> tuple[int, ...]:
        """Of that buffer."""
        paging, entry = self.paging, self.paging.groups[group].entry
        pages = paging.regions * self.region_pages(shape, group)
        return (pages, paging.page_tokens, shape.kv_heads(group), *entry)

    def page_bytes(self, shape: Shape, group: int) -> int:
        """Of one page in all of that group's layers."""
        (halves, width), dtype = self.paging.groups[group].entry, self.quantisation.kv
        entries = shape.cache_groups.count(group) * self.paging.page_tokens * shape.kv_heads(group)
        return entries * halves * ceil_div(width, dtype.group) * dtype.group_bytes

    def kv_bytes(self, shape: Shape) -> int:
        by_group = enumerate(self.paging.pages)
        return self.paging.regions * sum(n * self.page_bytes(shape, each) for each, n in by_group)
