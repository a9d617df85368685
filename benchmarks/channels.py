"""One synchronisation round among four actors, by each way that they could talk.

In a round, every actor sends a batch to every other and waits for theirs.
"""

import queue
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any

from maiaray.emulator.runtime.channel import ZmqChannel
from maiaray.emulator.runtime.ray.embedded import embedded_ray
from maiaray.emulator.runtime.ray.scratch import scratch_folder

ACTORS = 4
REPEATS = 5
# The size of a batch in bytes, and the rounds in one sample.
CASES = ((200, 200), (64 * 2**10, 100), (2**20, 10))

Batches = dict[int, bytes]
# Runs a number of rounds with batches of a size.
Rounds = Callable[[int, int], None]


class Peer:
    def __init__(self, index: int) -> None:
        self.index = index
        self.others = [other for other in range(ACTORS) if other != index]
        self.inboxes = {other: queue.SimpleQueue[bytes]() for other in self.others}
        self.channel: ZmqChannel

    def produce(self, size_bytes: int) -> Batches:
        return {other: bytes(size_bytes) for other in self.others}

    def consume(self, *produced: Batches) -> int:
        return sum(len(batches[self.index]) for batches in produced)

    def step(self, incoming: Batches, size_bytes: int) -> Batches:
        return self.produce(size_bytes)

    def deliver(self, source: int, batch: bytes) -> None:
        self.inboxes[source].put(batch)

    def call_rounds(self, peers: list[Any], rounds: int, size_bytes: int) -> None:
        for _ in range(rounds):
            for other, batch in self.produce(size_bytes).items():
                peers[other].deliver.remote(self.index, batch)
            for inbox in self.inboxes.values():
                inbox.get()

    def open_channel(self, folder: Path) -> None:
        self.channel = ZmqChannel(self.index, ACTORS, folder)

    def channel_rounds(self, rounds: int, size_bytes: int) -> None:
        for _ in range(rounds):
            for other, batch in self.produce(size_bytes).items():
                self.channel.send(other, batch)
            for _ in self.others:
                self.channel.receive()


@contextmanager
def actors(ray: ModuleType, **options: int) -> Iterator[list[Any]]:
    peers = [ray.remote(num_cpus=0, **options)(Peer).remote(index) for index in range(ACTORS)]
    try:
        yield peers
    finally:
        for peer in peers:
            ray.kill(peer)


@contextmanager
def through_the_driver(ray: ModuleType) -> Iterator[Rounds]:
    def run(rounds: int, size_bytes: int) -> None:
        sent: list[Batches] = []
        for _ in range(rounds):
            inboxes = (
                {source: batches[index] for source, batches in enumerate(sent) if source != index}
                for index in range(ACTORS)
            )
            pairs = zip(peers, inboxes, strict=True)
            sent = ray.get([peer.step.remote(inbox, size_bytes) for peer, inbox in pairs])

    with actors(ray) as peers:
        yield run


@contextmanager
def actor_calls(ray: ModuleType) -> Iterator[Rounds]:
    def run(rounds: int, size_bytes: int) -> None:
        ray.get([peer.call_rounds.remote(peers, rounds, size_bytes) for peer in peers])

    # A second thread takes deliveries while the first waits for them.
    with actors(ray, max_concurrency=2) as peers:
        yield run


@contextmanager
def compiled_graph(ray: ModuleType) -> Iterator[Rounds]:
    from ray.dag import InputNode, MultiOutputNode

    def run(rounds: int, size_bytes: int) -> None:
        # A graph has no cycles, so the driver starts each round; the batches go directly.
        for _ in range(rounds):
            ray.get(graph.execute(size_bytes))

    with actors(ray) as peers:
        with InputNode() as size:
            produced = [peer.produce.bind(size) for peer in peers]
            consumed = [
                peer.consume.bind(*produced[:index], *produced[index + 1 :])
                for index, peer in enumerate(peers)
            ]
        graph = MultiOutputNode(consumed).experimental_compile(
            _buffer_size_bytes=ACTORS * max(size_bytes for size_bytes, _ in CASES),
            _max_inflight_executions=1,
        )
        try:
            yield run
        finally:
            graph.teardown()


@contextmanager
def zmq_channel(ray: ModuleType) -> Iterator[Rounds]:
    def run(rounds: int, size_bytes: int) -> None:
        ray.get([peer.channel_rounds.remote(rounds, size_bytes) for peer in peers])

    with scratch_folder() as folder, actors(ray) as peers:
        ray.get([peer.open_channel.remote(folder) for peer in peers])
        yield run


def round_ms(run: Rounds, size_bytes: int, rounds: int) -> float:
    run(3, size_bytes)
    samples_s = []
    for _ in range(REPEATS):
        start_s = time.perf_counter()
        run(rounds, size_bytes)
        samples_s.append(time.perf_counter() - start_s)
    return statistics.median(samples_s) / rounds * 1000


def main() -> None:
    ways = {
        "through the driver": through_the_driver,
        "actor-to-actor calls": actor_calls,
        "compiled graph": compiled_graph,
        "ZmqChannel": zmq_channel,
    }
    print(f"Milliseconds a round among {ACTORS} actors, median of {REPEATS} samples")
    print(f"{'bytes in a batch':22}" + "".join(f"{size:>12,}" for size, _ in CASES))
    with embedded_ray() as ray:
        for name, way in ways.items():
            with way(ray) as run:
                print(f"{name:22}" + "".join(f"{round_ms(run, *case):12.2f}" for case in CASES))


if __name__ == "__main__":
    main()
