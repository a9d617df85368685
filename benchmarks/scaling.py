"""What a round costs each of 4, 16 and 48 actors, and the time that this predicts on a cluster.

The partitions are plain processes on this machine, joined by a cluster's channel. So their times
are CPU times, which do not count waiting for a core. A round lasts as long as its slowest actor.
"""

import gc
import multiprocessing
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest.mock import patch

import numpy as np

import maiaray
from benchmarks.report import Figure
from maiaray.emulator.runtime.channel import RunKey, Wire, ZmqChannel
from maiaray.emulator.runtime.messages import LaunchRequest, Reply, Setup
from maiaray.emulator.runtime.partition import Partition
from maiaray.emulator.runtime.placement import assign_owners
from maiaray.emulator.runtime.rounds import CHILDREN, MOST_IN_A_MESH
from maiaray.emulator.runtime.wire import decode
from maiaray.systems.wiring import Wiring

ACTORS, CHIPS, SIZE = (4, 16, 48), 768, "16MiB"
ONE_WAY_S, LINK_BYTES_PER_S = 50e-6, 1.25e9
"""Assumed of the cluster's network."""

BATCHES, BARE_BATCHES, OTHER_BYTES, PACKET_BYTES, CPU_S = range(5)
"""For an actor in a round, sent plus received. A bare batch has no packets."""


class CountingChannel(ZmqChannel):
    def __init__(self, index: int, count: int, wire: Wire) -> None:
        super().__init__(index, count, wire)
        self.count = count
        self.tallies: dict[int, list[float]] = defaultdict(lambda: [0.0] * 5)
        self.since_s = 0.0

    def send(self, peer: int, batch: bytes) -> None:
        super().send(peer, batch)
        self.note(batch)

    def receive(self) -> bytes:
        batch = super().receive()
        self.note(batch)
        return batch

    def note(self, packed: bytes) -> None:
        spent_s = time.process_time() - self.since_s
        batch = decode(packed, self.count)
        tally = self.tallies[batch.round]
        tally[BATCHES] += 1
        tally[BARE_BATCHES] += not batch.records
        tally[OTHER_BYTES] += len(packed) - len(batch.records)
        tally[PACKET_BYTES] += len(batch.records)
        tally[CPU_S] += spent_s
        self.since_s = time.process_time()


def act(setup: Setup, index: int, wire: Wire, driver: Connection) -> None:
    gc.disable()
    channel = CountingChannel(index, max(setup.owners) + 1, wire)
    driver.send(channel.endpoint)
    channel.join(driver.recv())
    launch = driver.recv()
    channel.since_s = time.process_time()
    partition = Partition(setup, index, channel)
    driver.send(reply := partition.launch(launch))
    while reply.ending is None:
        driver.send(reply := partition.resume())
    rounds = [channel.tallies[number] for number in sorted(channel.tallies)]
    rounds[-1][CPU_S] += time.process_time() - channel.since_s
    channel.close()
    driver.send(rounds)


class Processes:
    """A backend for one launch."""

    actors = ()

    def __init__(self, count: int) -> None:
        self.count = count
        self.pipes: list[Any] = []

    @contextmanager
    def open(self, setup: Setup, _: object) -> Iterator["Processes"]:
        owners = assign_owners(setup.plan().chips, self.count, Wiring(setup.system))
        setup, wire = replace(setup, owners=owners), Wire("127.0.0.1", RunKey.new())
        context = multiprocessing.get_context("fork")
        for index in range(self.count):
            ours, theirs = context.Pipe()
            context.Process(target=act, args=(setup, index, wire, theirs), daemon=True).start()
            theirs.close()
            self.pipes.append(ours)
        endpoints = dict(enumerate(each.recv() for each in self.pipes))
        for each in self.pipes:
            each.send(endpoints)
        yield self

    def run(self, launch: LaunchRequest) -> Iterator[Reply]:
        running = list(self.pipes)
        for each in running:
            each.send(launch)
        while running:
            pipe: Any = wait(running)[0]
            reply = pipe.recv()
            if reply.ending is not None:
                running.remove(pipe)
            yield reply


def all_reduce() -> maiaray.CollectiveRun:
    with tempfile.TemporaryDirectory() as folder:
        return maiaray.collective(
            "all-reduce", chips=CHIPS, size=SIZE, detail="summary", fast_forward=False, out=folder
        )


def hops(actors: int) -> int:
    """An opening and its receipt, then up the tree and down again."""
    levels, last = 0, actors - 1
    while last:
        levels, last = levels + 1, (last - 1) // CHILDREN
    return 1 if actors <= MOST_IN_A_MESH else 2 + 2 * levels


def measure() -> Iterator[Figure]:
    digests = set()
    for count in ACTORS:
        backend = Processes(count)
        with patch("maiaray.api.session.session.open_backend", backend.open):
            digests.add(all_reduce().digest)
        tallies = np.array([each.recv() for each in backend.pipes])
        rounds, means = tallies.shape[1], tallies.mean(axis=1)
        for what, column, unit in (
            ("batches", BATCHES, "batches"),
            ("batches without packets", BARE_BATCHES, "batches"),
            ("bytes of packets", PACKET_BYTES, "B"),
            ("other bytes", OTHER_BYTES, "B"),
        ):
            note = f"the median actor has {np.median(means[:, column]):,.1f}"
            yield Figure(f"{count} actors: most {what}", means[:, column].max(), unit, note=note)
        on_wire_s = (tallies[..., PACKET_BYTES] + tallies[..., OTHER_BYTES]) / LINK_BYTES_PER_S
        time_s = (tallies[..., CPU_S] + on_wire_s).max(axis=0).sum()
        cpu_s = tallies[..., CPU_S].sum(axis=1)
        note = f"{rounds} rounds; CPU: most {cpu_s.max():.2f} s, median {np.median(cpu_s):.2f} s"
        time_s += rounds * hops(count) * ONE_WAY_S
        yield Figure(f"Predicted on {count} machines", time_s, "s", note=note)
    start_s = time.process_time()
    if digests != {all_reduce().digest}:
        raise AssertionError("the digest depends on the actors")
    yield Figure("In one process", time.process_time() - start_s, "s")
