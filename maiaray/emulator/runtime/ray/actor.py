"""The Ray actor that holds one partition at a time."""

import gc
import os
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from threadpoolctl import threadpool_limits

from maiaray.emulator.runtime.channel import Wire, ZmqChannel
from maiaray.emulator.runtime.cores import batch_scheduling, core_for_each
from maiaray.emulator.runtime.messages import HostWrite, LaunchRequest, Loader, Reply, Setup
from maiaray.emulator.runtime.partition import Partition
from maiaray.errors import HostError, MaiarayError

Shard = tuple[int, str]
"""A rank, and the identity of what a file loader writes to it."""
Shards = tuple[Loader | None, Mapping[int, str]]
"""The loader if the actor can read its files, and the identity for each of its ranks."""


class ChipActor:
    """Failures that users should read are returned, since Ray would wrap them if raised."""

    def __init__(self) -> None:
        threadpool_limits(1)
        gc.disable()
        self._lock = threading.RLock()
        self._partition: Partition | None = None
        self._channel: ZmqChannel | None = None
        self._crowded = False
        self._held: dict[Shard, list[HostWrite]] = {}
        self._arriving: dict[Shard, list[HostWrite]] = {}
        self._loaded: dict[Shard, set[str]] = {}

    def pid(self) -> int:
        return os.getpid()

    def open(self, setup: Setup, index: int, route: Path | Wire) -> str | MaiarayError:
        """Gives its endpoint, if its peers must join it."""
        self.close()
        count = max(setup.owners) + 1
        self._crowded = isinstance(route, Path) and not core_for_each(count)
        with self._lock, batch_scheduling(self._crowded):
            try:
                self._channel = ZmqChannel(index, count, route) if count > 1 else None
                self._partition = Partition(setup, index, self._channel)
            except MaiarayError as error:
                return error
            return self._channel.endpoint if self._channel else ""

    def join(self, endpoints: Mapping[int, str]) -> MaiarayError | None:
        try:
            if self._channel is not None:
                self._channel.join(endpoints)
        except MaiarayError as error:
            return error
        return None

    def lacking(self, shards: Sequence[Shard]) -> list[Shard]:
        """Which of `shards` it does not hold. It drops any that are not listed."""
        self._held = {shard: self._held[shard] for shard in shards if shard in self._held}
        return [shard for shard in shards if shard not in self._held]

    def receive(self, shard: Shard, writes: Sequence[HostWrite]) -> None:
        # A copy lets go of Ray's object store, which is smaller than a model.
        own = [each._replace(content=each.content.copy()) for each in writes]
        self._arriving.setdefault(shard, []).extend(own)

    def launch(self, launch: LaunchRequest, files: Sequence[Shards]) -> Reply | MaiarayError:
        self._held |= self._arriving
        self._arriving = {}
        loaders: list[Loader] = [partial(self._writes, *each) for each in files]
        return self.advance(replace(launch, loaders=(*loaders, *launch.loaders)))

    def advance(self, launch: LaunchRequest | None = None) -> Reply | MaiarayError:
        with self._lock, batch_scheduling(self._crowded):
            if self._partition is None:
                return HostError("The run was abandoned.")
            try:
                return self._partition.launch(launch) if launch else self._partition.resume()
            except MaiarayError as error:
                return error

    def close(self) -> None:
        """End the run, even if it waits for a peer, and keep what it loaded from files."""
        if (channel := self._channel) is not None:
            channel.abandoned = True
        with self._lock:
            if self._channel is not None:
                self._channel.close()
            if self._partition is not None:
                for shard, names in self._loaded.items():
                    self._held[shard] = [
                        HostWrite(name, 0, self._partition.content(shard[0], name))
                        for name in names
                    ]
                self._partition = self._channel = channel = None
                gc.collect()
            self._channel, self._loaded, self._arriving = None, {}, {}

    def _writes(
        self, loader: Loader | None, identities: Mapping[int, str], rank: int
    ) -> Iterator[HostWrite]:
        shard, buffers = (rank, identities[rank]), set()
        if loader is None or shard in self._held:
            held = self._held.pop(shard, [])
            # One by one, so that memory never holds a shard twice.
            writes: Iterator[HostWrite] = (held.pop() for _ in range(len(held)))
        else:
            writes = iter(loader(rank))
        for write in writes:
            buffers.add(write.buffer)
            yield write
        self._loaded[shard] = buffers
