"""Pods that stay up, so that many runs pay once for start-up and for loading weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from maiaray.api.options.option import require_count
from maiaray.api.session.result import JsonResult
from maiaray.emulator.runtime.placement import Actor, spread
from maiaray.emulator.runtime.ray import named_pods
from maiaray.emulator.runtime.ray.actor_pool import LivePod, open_actor_pool
from maiaray.emulator.runtime.ray.connection import cleaned_up

_MOST_ACTORS = 12_288


@dataclass(frozen=True, kw_only=True)
class PodStatus(JsonResult):
    name: str
    actors: tuple[Actor, ...]
    """Those that are alive. They have chips only within a run."""
    busy: bool


@contextmanager
def pod(actors: int = 4, *, address: str | None = None) -> Iterator[LivePod]:
    """A pod for the length of the block. It ends with this process, however that ends."""
    actors = require_count("--actors", actors, 1, _MOST_ACTORS)
    with cleaned_up() as stack:
        pool = open_actor_pool(address, stack)
        pool.start_long_lived(spread(actors, pool.machines), stack)
        live = LivePod(pool)
        stack.callback(setattr, live, "_pool", None)
        yield live


def pod_up(name: str = "default", actors: int = 4, *, address: str | None = None) -> PodStatus:
    """A pod that stays until `pod_down`. Give its name to a command as `pod`."""
    pool = named_pods.bring_up(name, require_count("--actors", actors, 1, _MOST_ACTORS), address)
    return PodStatus(name=name, actors=pool.actors(), busy=False)


def pod_status(name: str | None = None, *, address: str | None = None) -> list[PodStatus]:
    """That pod, or all that are up."""
    statuses = []
    for each in named_pods.names(address) if name is None else [name]:
        pool, busy = named_pods.look_at(each, address)
        statuses.append(PodStatus(name=each, actors=pool.actors(), busy=busy))
    return statuses


def pod_down(name: str = "default", *, address: str | None = None) -> None:
    named_pods.bring_down(name, address)
