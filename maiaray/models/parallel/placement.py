"""Which experts lie on which chips."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, lru_cache
from heapq import heapify, heapreplace

import numpy as np
from numpy.typing import NDArray

from maiaray.models.parallel.layout import Layout
from maiaray.models.spec.model import ModelSpec

Integers = NDArray[np.int64]
ExpertLoads = tuple[tuple[int, ...], ...]
"""By layer: how many tokens of a sample chose each expert."""


@dataclass(frozen=True)
class ExpertPlacement:
    """As in vLLM, a checkpoint's experts are logical, and those on the chips physical.

    Each of the `ep` ranks has a run of the physical ones, and the chips route by their numbers.
    """

    experts: int
    ep: int
    redundant: int = 0
    layers: tuple[tuple[int, ...], ...] = field(default=(), hash=False)
    """By layer, the logical expert of each physical one. By default they follow in turn."""

    @property
    def physical(self) -> int:
        return self.experts + self.redundant

    @cached_property
    def edges(self) -> list[int]:
        """Each rank's first physical expert, and then the end of the last one's."""
        return [rank * self.physical // self.ep for rank in range(self.ep + 1)]

    def logical(self, layer: int) -> Sequence[int]:
        own = self.layers[layer] if layer < len(self.layers) else ()
        return own or [each % self.experts for each in range(self.physical)]

    def table(self, layer: int) -> Integers:
        """As the routing kernel's `Copies` has it."""
        logical = np.array(self.logical(layer))
        counts = np.bincount(logical)
        return np.concatenate([counts.cumsum() - counts, counts, logical.argsort(kind="stable")])

    def copies_taken(self, layer: int, choices: Integers, turns: Integers) -> Integers:
        """The physical experts of rows with those logical `choices`, as the chips find them."""
        if not self.redundant:
            return choices
        firsts, counts, copies = np.split(self.table(layer), [self.experts, 2 * self.experts])
        return copies[firsts[choices] + turns[:, None] % counts[choices]]

    def balanced(self, loads: Sequence[float]) -> tuple[int, ...]:
        """A layer's table for those loads, by the two greedy steps of DeepSeek's EPLB.

        The expert whose copies have most gets another. Then the heaviest go to the lightest ranks.
        """
        counts = [1] * self.experts
        busiest = [(-load, expert) for expert, load in enumerate(loads)]
        heapify(busiest)
        for _ in range(self.redundant):
            expert = busiest[0][1]
            counts[expert] += 1
            share = loads[expert] / counts[expert] if counts[expert] < self.ep else -1
            heapreplace(busiest, (-share, expert))
        held: list[list[int]] = [[] for _ in range(self.ep)]
        totals, room = np.zeros(self.ep), np.diff(self.edges)
        for expert in sorted(range(self.experts), key=lambda each: -loads[each] / counts[each]):
            left = counts[expert]
            while left:
                # Copies on one chip would share nothing, so each round takes different ranks.
                ranks = np.flatnonzero(room)
                for rank in ranks[np.lexsort((-room[ranks], totals[ranks]))][:left]:
                    held[rank].append(expert)
                    totals[rank] += loads[expert] / counts[expert]
                    room[rank] -= 1
                    left -= 1
        return tuple(expert for own in held for expert in sorted(own))


def place_experts(config: ModelSpec, layout: Layout, loads: ExpertLoads) -> ExpertPlacement:
    """Without redundant ones, or without `loads`, each rank has a run of them."""
    even = ExpertPlacement(config.experts.count if config.experts else 0, layout.ep)
    if not (even.experts and layout.redundant_experts):
        return even
    return _balanced(replace(even, redundant=layout.redundant_experts), loads)


@lru_cache(16)
def _balanced(even: ExpertPlacement, loads: ExpertLoads) -> ExpertPlacement:
    return replace(even, layers=tuple(even.balanced(each) if each else () for each in loads))
