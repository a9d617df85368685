"""The terms of the cost model in docs/reference/performance.md, and what it predicts.

Sixteen actors share this machine, so the terms are CPU times, which do not count waiting for a
core. They use a cluster's channel. Its bytes are read from loopback: keep that otherwise quiet.
"""

import statistics
import tempfile
import time
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

import psutil

import maiaray
from benchmarks.report import Figure

ACTORS, CHIPS, SIZE = 16, 768, "16MiB"
ONE_WAY_S, LINK_BYTES_PER_S = 50e-6, 1.25e9
"""Assumed of the cluster's network."""


def all_reduce(**where: Any) -> maiaray.CollectiveRun:
    with tempfile.TemporaryDirectory() as folder:
        return maiaray.collective(
            "all-reduce", chips=CHIPS, size=SIZE, detail="summary", out=folder, **where
        )


def counters(pod: maiaray.LivePod) -> list[float]:
    """Bytes over loopback, and each actor's CPU time."""
    interfaces = psutil.net_io_counters(pernic=True)
    sent = sum(each.bytes_sent for name, each in interfaces.items() if name.startswith("lo"))
    return [sent, *(sum(psutil.Process(each.pid).cpu_times()[:2]) for each in pod.actors)]


def measure() -> Iterator[Figure]:
    start = time.process_time()
    all_reduce(actors="none")
    work_s = time.process_time() - start
    with (
        maiaray.pod(ACTORS) as pod,
        patch.object(pod._borrow(), "local", new=False),
        patch.object(pod._borrow(), "refresh_members"),
    ):
        few = all_reduce(pod=pod, actors=2).sync_rounds
        before = counters(pod)
        rounds = all_reduce(pod=pod).sync_rounds
        sent, hub_s, *others_s = (a - b for a, b in zip(counters(pod), before, strict=True))
    own_s = (statistics.mean(others_s) - work_s / ACTORS) / rounds
    per_peer_s = (hub_s - statistics.mean(others_s)) / rounds / (ACTORS - 1)
    yield Figure("Work in one process", work_s, "s")
    yield Figure("Rounds", rounds, "rounds", note=f"{few:,} on two actors")
    yield Figure("Work per round", 1e3 * work_s / rounds, "ms")
    yield Figure("Bytes per round", sent / rounds / 1e3, "kB")
    yield Figure("A round's cost to each actor", 1e3 * own_s, "ms")
    yield Figure("A round's cost to the hub, for each peer", 1e3 * per_peer_s, "ms")
    for machines in (16, 128):
        round_s = own_s + (machines - 1) * per_peer_s + 2 * ONE_WAY_S
        time_s = work_s / machines + rounds * round_s + sent / LINK_BYTES_PER_S
        yield Figure(f"Predicted on {machines} machines", time_s, "s")
