"""Runs partitions as threads, to test their synchronisation without Ray."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from queue import SimpleQueue
from threading import Lock

import pytest

from maiaray.emulator.runtime.partition import Partition

HANG_S = 180


class PeerFailedError(Exception):
    """Frees a partition whose peer will send nothing more."""


class MemoryChannel:
    def __init__(self, index, queues, tamper, turn):
        self.index, self.queues, self.tamper, self.turn = index, queues, tamper, turn

    def send(self, peer, batch):
        self.queues[peer].put(self.tamper(self.index, peer, batch))

    def receive(self):
        self.turn.release()
        try:
            batch = self.queues[self.index].get(timeout=HANG_S)
        finally:
            self.turn.acquire()
        if batch is None:
            raise PeerFailedError
        return batch

    def close(self):
        for queue in self.queues:
            queue.put(None)


class Threads:
    """A backend whose partitions are threads. `tamper(sender, receiver, batch)` edits batches."""

    actors = ()

    def __init__(self, setup, tamper=lambda sender, receiver, batch: batch):
        indices = range(max(setup.owners) + 1)
        queues = [SimpleQueue() for _ in indices]
        # One runs at a time, since they share module state that actors would each have a copy of.
        self.turn = Lock()
        self.channels = [MemoryChannel(index, queues, tamper, self.turn) for index in indices]
        self.partitions = [
            Partition(setup, index, self.channels[index] if len(indices) > 1 else None)
            for index in indices
        ]

    def run(self, launch):
        with ThreadPoolExecutor(len(self.partitions)) as pool:
            calls = [pool.submit(self._replies, each, launch) for each in range(len(self.channels))]
        for call in sorted(calls, key=lambda call: isinstance(call.exception(), PeerFailedError)):
            yield from call.result()

    def _replies(self, index, launch):
        partition = self.partitions[index]
        try:
            with self.turn:
                replies = [partition.launch(launch)]
                while replies[-1].ending is None:
                    replies.append(partition.resume())
        except BaseException:
            self.channels[index].close()
            raise
        return replies


@contextmanager
def on_threads(owners, **options):
    """Within the block, the public functions run chip `n` in the thread `owners[n]`."""

    @contextmanager
    def open_backend(setup, where):
        yield Threads(replace(setup, owners=owners), **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("maiaray.api.session.session.open_backend", open_backend)
        yield
