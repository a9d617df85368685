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
        window = config.window - 1 if config.windowed else 0
        longest = max(_TOKENS[-1], 2 * window)
        source.reserve_blocks(1, longest)
        prompt = static_step(job, "prefill", [Chunk(0, 0, longest)])
        entries = plan_transfer(job, prompt).entries_by_pair()
        total, first = entries.total(), target.plan.first_rank
        target.reserve_blocks(1, 1)
        layer_bytes = [
            (windowed, target.plan.kv_bytes(chip.shape) // len(chip.shape.windowed))
            for chip in target.chips
            if not chip.place.member
            for windowed in chip.shape.windowed
        ]
        full, recent = (
            sum(size for windowed, size in layer_bytes if windowed == kind)
            // target.plan.paging.block_tokens
            for kind in (False, True)
        )
        knots = [*_TOKENS, *[max(window, 1), max(2 * window, 1), longest] * bool(window)]
        return Transfer(
            Curve(knots, self.probes(site).transfer),
            lambda tokens: full * tokens + recent * min(tokens, window),
            {(giver, taker - first): count / total for (giver, taker), count in entries.items()},
        )
