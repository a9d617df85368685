"""Actors on their machines: started for one run, or kept for many."""

import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

from maiaray.emulator.runtime.ray.actor import ChipActor
from maiaray.emulator.runtime.ray.connection import connected_ray, end_actor, ray_at
from maiaray.emulator.runtime.ray.embedded import embedded_head, embedded_ray
from maiaray.emulator.runtime.ray.machines import (
    LostError,
    Machine,
    Watch,
    living_nodes,
    pinned_to,
    survey,
    this_machine,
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
        self.standing = False
        self._busy = threading.Lock()

    def start(self, homes: Sequence[Machine], stack: ExitStack, standing: bool = False) -> None:
        """The `stack` ends them."""
        remote, self.standing = self.ray.remote(ChipActor), standing
        for index, home in enumerate(homes):
            # A second thread lets `close` end a wait for a peer whose driver has gone.
            options = pinned_to(home.node) | self._named(index) | {"max_concurrency": 1 + standing}
            self.members.append(PooledActor(remote.options(**options).remote(), home.node))
            stack.callback(end_actor, self.ray, self.members[-1].handle)

    def survey(self, stack: ExitStack) -> None:
        if not self.local:
            self.machines, self.sentinels = survey(self.ray, stack, self._named)

    def _named(self, part: int | str) -> dict[str, str]:
        if self.name is None:
            return {}
        return {"name": f"{self.name}/{part}", "namespace": NAMESPACE, "lifetime": "detached"}

    def roll_call(self) -> None:
        """Learn the process ids, and drop the actors that are gone, and machines without any."""
        nodes = {""} if self.local else living_nodes(self.ray).keys()
        calls = {each.handle.pid.remote(): each for each in self.members if each.node in nodes}
        watch, waiting = Watch(self.ray, self.sentinels, nodes), list(calls)
        while waiting:
            _, waiting = self.ray.wait(waiting, num_returns=len(waiting), timeout=1)
            lost = watch.lost()
            calls = {call: each for call, each in calls.items() if each.node not in lost}
            waiting = [call for call in waiting if call in calls]
        self.members = []
        for call, member in calls.items():
            with suppress(self.ray.exceptions.RayError):
                self.members.append(replace(member, pid=self.ray.get(call)))
        counts = Counter(each.node for each in self.members)
        self.machines = [replace(m, actors=counts[m.node]) for m in self.machines if counts[m.node]]

    def stand(self, homes: Sequence[Machine], stack: ExitStack) -> None:
        self.start(homes, stack, standing=True)
        self.roll_call()
        if len(self.members) < len(homes):
            raise LostError(f"Only {len(self.members)} of the pod's {len(homes)} actors started.")

    def seat(self, homes: Sequence[Machine]) -> list[PooledActor]:
        """A member on each of these machines: the same each time, which keeps their weights."""
        free = {
            node: [m for m in self.members if m.node == node] for node in {h.node for h in homes}
        }
        return [free[home.node].pop(0) for home in homes]

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        if not self._busy.acquire(blocking=False):
            raise InputError("The pod is busy with another run. Wait for it, or use a second pod.")
        try:
            self.roll_call()
            if not self.members:
                raise HostError("None of the pod's actors is left. Bring it down, and up again.")
            yield
        finally:
            self._busy.release()


def open_crew(address: str | None, stack: ExitStack, name: str | None = None) -> ActorPool:
    """With its machines surveyed, and no members yet."""
    local = is_local(address)
    crew = ActorPool(
        stack.enter_context(ray_at(address) if address else embedded_ray()), local, name
    )
    crew.survey(stack)
    return crew
