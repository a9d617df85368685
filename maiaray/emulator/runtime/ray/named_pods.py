"""Pods that outlive their command. Each has a record in its Ray's key-value store."""

import json
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from types import ModuleType
from typing import Any

from maiaray.emulator.runtime.interrupts import signals_deferred
from maiaray.emulator.runtime.placement import Machine, spread
from maiaray.emulator.runtime.ray import persistent_heads
from maiaray.emulator.runtime.ray.actor_pool import (
    NAMESPACE,
    ActorPool,
    PooledActor,
    open_actor_pool,
)
from maiaray.emulator.runtime.ray.connection import cleaned_up, connected_ray, head_answers, ray_at
from maiaray.emulator.runtime.ray.embedded import embedded_head, embedded_ray, private_variables
from maiaray.emulator.runtime.release import release
from maiaray.errors import InputError

_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,62}")


def bring_up(name: str, actors: int, address: str | None) -> ActorPool:
    """Without an address or a Ray in this process, the pod gets an embedded Ray of its own."""
    own = address is None and connected_ray() is None
    taken = InputError(f"The pod {name} is up already. Choose another name, or bring it down.")
    if persistent_heads.find(_checked(name)) and own:
        raise taken
    with cleaned_up() as stack:
        ray = stack.enter_context(ray_at(address) if address else embedded_ray())
        undo = stack.enter_context(ExitStack())
        if _get(f"pod/{name}"):
            raise taken
        try:
            pool = open_actor_pool("auto" if address else None, undo, name)
            pool.start_long_lived(spread(actors, pool.machines), undo)
        except ray.exceptions.ActorAlreadyExistsError:
            raise taken from None
        record = {
            "release": release(),
            "local": pool.local,
            "machines": [asdict(each) for each in pool.machines],
            "sentinels": list(pool.sentinels),
            "nodes": [each.node for each in pool.members],
        }
        with signals_deferred():
            _put(f"pod/{name}", record)
            if own and (head := embedded_head()):
                persistent_heads.leave_running(name, head)
            undo.pop_all()
    return pool


def bring_down(name: str, address: str | None) -> None:
    if address is None and (head := persistent_heads.find(_checked(name))):
        persistent_heads.stop(name, head)
        return
    with _found(name, address) as (pool, _):
        for handle in (*(each.handle for each in pool.members), *pool.sentinels.values()):
            pool.ray.kill(handle)
        _delete(f"pod/{name}")
        _delete(f"lease/{name}")


def names(address: str | None) -> list[str]:
    if address is None and connected_ray() is None:
        return persistent_heads.names()
    with ray_at(address or "auto"):
        keys = _store()._internal_kv_list("pod/", namespace=NAMESPACE)
    return sorted(key.decode().removeprefix("pod/") for key in keys)


def look_at(name: str, address: str | None) -> tuple[ActorPool, bool]:
    """The pod's live actors, and whether a run is using them."""
    with _found(name, address) as (pool, _):
        pool.refresh_members()
        return pool, _is_leased(pool.ray, name)


@contextmanager
def leased(name: str, address: str | None) -> Iterator[ActorPool]:
    with _found(name, address) as (pool, theirs), ExitStack() as stack:
        if theirs != release():
            raise InputError(
                f"The pod {name} runs maiaray {theirs}, but this is {release()}. Bring it down, "
                "and up again."
            )
        with signals_deferred():
            job = pool.ray.get_runtime_context().get_job_id()
            if _is_leased(pool.ray, name) or not _put(f"lease/{name}", job):
                raise InputError(
                    f"The pod {name} is busy with another run. Wait for it, or use a second pod."
                )
            stack.callback(lambda: _delete(f"lease/{name}") if head_answers(pool.ray) else None)
        yield pool


def _is_leased(ray: ModuleType, name: str) -> bool:
    """A driver that was killed loses its lease."""
    if (holder := _get(f"lease/{name}")) is None:
        return False
    if any(job["JobID"] == holder and not job["IsDead"] for job in ray._private.state.jobs()):
        return True
    _delete(f"lease/{name}")
    return False


@contextmanager
def _found(name: str, address: str | None) -> Iterator[tuple[ActorPool, str]]:
    """The pod, and the release that it runs."""
    head = persistent_heads.find(_checked(name)) if address is None else None
    where = f" at {address}" if address else ""
    missing = InputError(f"No pod {name} is up{where}. `maiaray pod status` lists those that are.")
    if not (address or head or connected_ray()):
        raise missing
    variables = private_variables(head.folder) if head else None
    with ray_at(head.address if head else address or "auto", variables) as ray:
        if (record := _get(f"pod/{_checked(name)}")) is None:
            raise missing
        pool = ActorPool(ray, record["local"], name)
        pool.long_lived, pool.machines = True, [Machine(**each) for each in record["machines"]]
        # Ray forgets the name of an actor that has died.
        for node in record["sentinels"]:
            with suppress(ValueError):
                pool.sentinels[node] = ray.get_actor(f"{name}/{node}", NAMESPACE)
        for index, node in enumerate(record["nodes"]):
            with suppress(ValueError):
                pool.members.append(PooledActor(ray.get_actor(f"{name}/{index}", NAMESPACE), node))
        yield pool, record["release"]


def _checked(name: str) -> str:
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise InputError(
            f"A pod's name is up to 63 letters, digits, dots, dashes and underscores, not {name!r}."
        )
    return name


def _store() -> ModuleType:
    from ray.experimental import internal_kv

    return internal_kv


def _get(key: str) -> Any:
    text = _store()._internal_kv_get(key, namespace=NAMESPACE)
    return None if text is None else json.loads(text)


def _put(key: str, value: object) -> bool:
    """False if the key is taken."""
    return not _store()._internal_kv_put(key, json.dumps(value), False, namespace=NAMESPACE)


def _delete(key: str) -> None:
    _store()._internal_kv_del(key, namespace=NAMESPACE)
