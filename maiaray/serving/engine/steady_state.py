"""The part of a run between its warm-up and its last arrival, and whether that is steady."""

from typing import NamedTuple

import numpy as np

from maiaray.serving.engine.request_table import RequestTable
from maiaray.serving.workload.prefixes import Chains
from maiaray.serving.workload.requests import NONE, Requests

STEADY_DRIFT = 0.01
"""How far the work that ends may fall short of that which arrives."""

_SAMPLED_REQUESTS = 256


class Snapshot(NamedTuple):
    """The engine at one end of the measured span."""

    time_ns: int
    energy_j: float
    arrived: int
    """The number of the request that had just come."""
    queued: list[int]
    misses: tuple[int, ...]


class Drift(NamedTuple):
    """Growth over the span, as shares of the work that arrived in it. Both are 0 if steady."""

    backlog: float
    """Of all that is unfinished. It grows while the chips fill, and under overload."""
    queue: float
    """Of the sessions that wait for admission, which means overload."""


def drift_of(table: RequestTable, start: Snapshot, end: Snapshot, longest: int) -> Drift:
    """Work is counted both in requests and in output tokens, since a few may hold most of those."""
    requests, roots, ends_ns = table.requests, table.requests.roots(), table["end_ns"]
    fit = requests.fit(longest)
    weights = np.stack([fit, fit * requests.output_tokens])

    def unfinished(at: Snapshot) -> np.ndarray:
        left = (roots <= at.arrived) & ((ends_ns == NONE) | (ends_ns > at.time_ns))
        queued = left & np.isin(roots, roots[at.queued])
        return np.array([weights[:, each].sum(1) for each in (left, queued)])

    arrived = np.maximum(weights[:, roots > start.arrived].sum(1), 1)
    return Drift(*((unfinished(end) - unfinished(start)) / arrived).max(1).tolist())


def cached_run_tokens(requests: Requests) -> int:
    """The mean length of the runs that requests leave in a prefix cache.

    0 if they all leave the same one, as a system prompt does, since that never fills the cache.
    """
    chains, lengths = Chains(requests), {}
    for number in range(0, len(requests), -(-len(requests) // _SAMPLED_REQUESTS)):
        start = 0
        for key, end in chains.of(number):
            lengths[key], start = end - start, end
    return sum(lengths.values()) // len(lengths) if len(lengths) > 1 else 0
