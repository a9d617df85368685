"""All costs that a process has come by, whatever deployment asked for them."""

from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from maiaray.models.layers.step import Chunk
from maiaray.runner.static_batch import static_step
from maiaray.runner.step_plan import plan_transfer
from maiaray.serving.costs.cost_key import CostKey
from maiaray.serving.costs.grid import Curve
from maiaray.serving.costs.profiler import Profiler
from maiaray.serving.costs.tables import Tables

_TOKENS = [1 << power for power in range(13)]
"""A transfer of more takes the same for each further token."""
_SWAPPED_BLOCKS = (1, 4, 32)


class Transfer(NamedTuple):
    costs: Curve
    size_bytes: Callable[[int], int]
    """Both by a prompt's tokens."""
    shares: dict[tuple[int, int], float]
    """By the two chips' places in their replicas."""


class CostCache:
    def __init__(self, folder: Path, on_emulation: Callable[[], object] = lambda: None) -> None:
        self.emulations = 0
        self.on_emulation = on_emulation
        self.probes = cache(partial(Profiler, folder=folder, on_emulation=self._count))
        self.steps = Tables(self.probes).steps
        self.swaps, self.transfer = cache(self._swaps), cache(self._transfer)

    def _count(self) -> None:
        self.emulations += 1
        self.on_emulation()

    def _swaps(self, site: CostKey, outward: bool) -> Curve:
        return Curve(_SWAPPED_BLOCKS, partial(self.probes(site).swap, outward))

    def _transfer(self, site: CostKey) -> Transfer:
        """Between the first attention groups."""
        job, config = site.job(), site.config
        source, target = job.pools
        windows = [each.window - 1 for each in config.cache_groups if each.window]
        longest = max(_TOKENS[-1], 2 * max(windows, default=0))
        source.reserve_blocks(1, longest)
        prompt = static_step(job, "prefill", [Chunk(0, 0, longest)])
        entries = plan_transfer(job, prompt).entries_by_pair()
        total, first = entries.total(), target.plan.first_rank
        plan, chips = target.plan, target.chips_by_dp_rank[0]
        token_bytes = [
            (cache, sum(plan.page_bytes(c.shape, group) for c in chips) // plan.paging.page_tokens)
            for group, cache in enumerate(config.cache_groups)
        ]
        knots = [*_TOKENS, *(max(n * each, 1) for each in windows for n in (1, 2)), longest]
        return Transfer(
            Curve(knots, self.probes(site).transfer),
            lambda tokens: sum(size * cache.kept(tokens) for cache, size in token_bytes),
            {(giver, taker - first): count / total for (giver, taker), count in entries.items()},
        )
