"""The experts' loads in the few layers that are emulated for all."""

from dataclasses import replace

import numpy as np

from maiaray.models.stage.step import Batch
from maiaray.runner.expert_loads import count_choices, sums_by_chip
from maiaray.runner.expert_routing import Integers, choose_routing
from maiaray.serving.costs.cost_key import CostKey

_MOST_DRAWS = 20_000_000
_LEAST_DRAWN_LAYERS = 4


def typical_choices(key: CostKey, batch: Batch, count: int) -> Integers:
    """The expert counts of `count` layers, each typical of one quantile of all layers' loads."""
    experts = key.config.experts
    assert experts is not None
    rows = sum(each.tokens for group in batch.chunks for run in group for each in run)
    drawn = experts.layers[: max(_MOST_DRAWS // (rows * experts.count), _LEAST_DRAWN_LAYERS)]
    routing = choose_routing(key.routing, experts, key.seed)
    counts = count_choices(replace(experts, layers=drawn), batch, routing)
    ep, unit = key.replicas[0].layout.ep, key.replicas[0].system.tensor.rows
    # The blocks of rows that the busiest chip multiplies.
    loads = sums_by_chip(-(-counts.sum(0) // unit), ep).max(-1).sum(0)
    chosen, left = [], loads.mean() * count
    for share in np.array_split(np.resize(np.sort(loads), max(count, len(loads))), count)[:-1]:
        chosen.append(np.abs(loads - share.mean()).argmin())
        left -= loads[chosen[-1]]
    return counts[:, :, [*chosen, np.abs(loads - left).argmin()]]
