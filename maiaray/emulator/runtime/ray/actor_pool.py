"""Actors on their machines: started for one run, or kept for many."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from maiaray.emulator.runtime.placement import Actor, Machine, this_machine
from maiaray.emulator.runtime.ray.actor import ChipActor
from maiaray.emulator.runtime.ray.connection import connected_ray, end_actor, ray_at
from maiaray.emulator.runtime.ray.embedded import embedded_head, embedded_ray
from maiaray.emulator.runtime.ray.machines import (
    Heartbeat,
    LostError,
    living_nodes,
    pinned_to,
    survey,
)
from maiaray.errors import HostError, InputError

NAMESPACE = "maiaray"


@dataclass(frozen=True)
class PooledActor:
    handle: Any
    node: str
    pid: int = 0


def is_local(address: str | None) -> bool:
    """Whether the actors would be in an embedded Ray, and so see this process's files."""
    return address is None and (connected_ray() is None or embedded_head() is not None)


class ActorPool:
    def __init__(self, ray: ModuleType, local: bool, name: str | None = None) -> None:
        """With a `name`, its actors can be found by name, and outlive this process."""
        self.ray, self.local, self.name = ray, local, name
        self.machines: list[Machine] = [this_machine()]
        self.sentinels: dict[str, Any] = {}
        self.members: list[PooledActor] = []
        self.long_lived = False
        self._busy = threading.Lock()

    def start(self, hosts: Sequence[Machine], stack: ExitStack, long_lived: bool = False) -> None:
        """The `stack` ends them."""
        remote, self.long_lived = self.ray.remote(ChipActor), long_lived
        for index, host in enumerate(hosts):
            # A second thread lets `close` end a wait for a peer whose driver has gone.
            options = (
                pinned_to(host.node) | self._named(index) | {"max_concurrency": 1 + long_lived}
            )
            self.members.append(PooledActor(remote.options(**options).remote(), host.node))
            stack.callback(end_actor, self.ray, self.members[-1].handle)

    def _named(self, part: int | str) -> dict[str, str]:
        if self.name is None:
            return {}
        return {"name": f"{self.name}/{part}", "namespace": NAMESPACE, "lifetime": "detached"}

    def refresh_members(self) -> None:
        """Learn the process ids, and drop the actors that are gone, and machines without any."""
        nodes = {""} if self.local else living_nodes(self.ray).keys()
        calls = {each.handle.pid.remote(): each for each in self.members if each.node in nodes}
        heartbeat, waiting = Heartbeat(self.ray, self.sentinels, nodes), list(calls)
        while waiting:
            _, waiting = self.ray.wait(waiting, num_returns=len(waiting), timeout=1)
            lost = heartbeat.lost()
            calls = {call: each for call, each in calls.items() if each.node not in lost}
            waiting = [call for call in waiting if call in calls]
        self.members = []
        for call, member in calls.items():
            with suppress(self.ray.exceptions.RayError):
                self.members.append(replace(member, pid=self.ray.get(call)))
        counts = Counter(each.node for each in self.members)
        self.machines = [replace(m, actors=counts[m.node]) for m in self.machines if counts[m.node]]

    def start_long_lived(self, hosts: Sequence[Machine], stack: ExitStack) -> None:
        self.start(hosts, stack, long_lived=True)
        self.refresh_members()
        if len(self.members) < len(hosts):
            raise LostError(f"Only {len(self.members)} of the pod's {len(hosts)} actors started.")

    def members_on(self, hosts: Sequence[Machine]) -> list[PooledActor]:
        """A member on each of these machines: the same each time, which keeps their weights."""
        free = {
            node: [m for m in self.members if m.node == node] for node in {h.node for h in hosts}
        }
        return [free[host.node].pop(0) for host in hosts]

    def actors(self) -> tuple[Actor, ...]:
        addresses = {each.node: each.address for each in self.machines}
        return tuple(Actor(each.pid, addresses[each.node], ()) for each in self.members)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise InputError("The pod is busy with another run. Wait for it, or use a second pod.")
        try:
            self.refresh_members()
            if not self.members:
                raise HostError("None of the pod's actors is left. Bring it down, and up again.")
            yield
        finally:
            self._busy.release()


class LivePod:
    """Give it to a command as `pod`."""

    def __init__(self, pool: ActorPool) -> None:
        self.actors = pool.actors()
        self._pool: ActorPool | None = pool

    def _borrow(self) -> ActorPool:
        if self._pool is None:
            raise InputError("The pod went down at the end of its `with` block.")
        return self._pool


def open_actor_pool(address: str | None, stack: ExitStack, name: str | None = None) -> ActorPool:
    """With its machines surveyed, and no members yet."""
    local = is_local(address)
    pool = ActorPool(
        stack.enter_context(ray_at(address) if address else embedded_ray()), local, name
    )
    if not local:
        pool.machines, pool.sentinels = survey(pool.ray, stack, pool._named)
    return pool
