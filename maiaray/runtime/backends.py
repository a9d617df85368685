"""The two homes of partitions: the calling process, and Ray actors."""

import gc
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, Protocol

from threadpoolctl import threadpool_limits

from maiaray.errors import HostError, MaiarayError
from maiaray.runtime.channel import ZmqChannel, channel_folder
from maiaray.runtime.embedded import embedded_ray
from maiaray.runtime.orders import Launch, Reply, Setup
from maiaray.runtime.partition import Partition
from maiaray.runtime.placement import Actor


class Backend(Protocol):
    actors: tuple[Actor, ...]

    def run(self, launch: Launch) -> Iterator[Reply]:
        """Every partition's replies to a launch, as they come."""


class InProcess:
    def __init__(self, setup: Setup) -> None:
        self.actors: tuple[Actor, ...] = ()
        self._partition = Partition(setup, 0, None)

    def run(self, launch: Launch) -> Iterator[Reply]:
        reply = self._partition.launch(launch)
        while reply.ending is None:
            yield reply
            reply = self._partition.resume()
        yield reply


class ChipActor:
    """Failures that users should read are returned, since Ray would wrap them if raised."""

    def __init__(self, setup: Setup, index: int, folder: Path) -> None:
        threadpool_limits(1)
        gc.disable()
        count = max(setup.owners) + 1
        channel = ZmqChannel(index, count, folder) if count > 1 else None
        self._partition = Partition(setup, index, channel)

    def locate(self) -> tuple[int, str]:
        import ray

        return os.getpid(), ray.util.get_node_ip_address()  # type: ignore[no-untyped-call]

    def advance(self, launch: Launch | None) -> Reply | MaiarayError:
        try:
            return self._partition.resume() if launch is None else self._partition.launch(launch)
        except MaiarayError as error:
            return error


class OnRay:
    def __init__(self, setup: Setup, ray: ModuleType, stack: ExitStack) -> None:
        self._ray = ray
        folder = stack.enter_context(channel_folder())
        # Actors spend much of their time waiting for each other, so they reserve no core.
        remote = ray.remote(num_cpus=0)(ChipActor)
        placed = list(zip(setup.plan().chips, setup.owners, strict=True))
        self._chips = [
            tuple(chip for chip, owner in placed if owner == index)
            for index in range(max(setup.owners) + 1)
        ]
        self._handles = []
        for index in range(len(self._chips)):
            self._handles.append(remote.remote(setup, index, folder))
            stack.callback(ray.kill, self._handles[-1])
        places = [handle.locate.remote() for handle in self._handles]
        self.actors = tuple(
            Actor(*self._result(place, index), self._chips[index])  # type: ignore[call-arg]
            for index, place in enumerate(places)
        )

    def run(self, launch: Launch) -> Iterator[Reply]:
        calls = {each.advance.remote(launch): index for index, each in enumerate(self._handles)}
        while calls:
            (ready,), _ = self._ray.wait(list(calls))
            index = calls.pop(ready)
            reply = self._result(ready, index)
            if isinstance(reply, MaiarayError):
                raise reply
            if reply.ending is None:
                calls[self._handles[index].advance.remote(None)] = index
            yield reply

    def _result(self, call: Any, index: int) -> Any:
        try:
            return self._ray.get(call)
        except self._ray.exceptions.RayError as error:
            chips = ", ".join(map(str, self._chips[index]))
            cause = getattr(error, "cause", None) or "its process ended"
            raise HostError(
                f"The actor of chip {chips} failed: {cause}. If memory ran out, try fewer --actors."
            ) from error


@contextmanager
def open_backend(setup: Setup, on_ray: bool) -> Iterator[Backend]:
    with ExitStack() as stack:
        if on_ray:
            yield OnRay(setup, stack.enter_context(embedded_ray()), stack)
        else:
            # One thread, as in an actor, so that sums are taken in the same order.
            stack.enter_context(threadpool_limits(1))
            stack.enter_context(_collector_paused())
            yield InProcess(setup)


@contextmanager
def _collector_paused() -> Iterator[None]:
    """Instructions leave no cycles behind, and looking for them took a fifth of a run."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
