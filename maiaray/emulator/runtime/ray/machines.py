"""The machines of a cluster: what each has, and whether it still answers."""

import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from maiaray.emulator.runtime.placement import Machine
from maiaray.emulator.runtime.ray.connection import end_actor, head_answers
from maiaray.emulator.runtime.release import release
from maiaray.errors import HostError, InputError

_SILENCE_S = 15
"""Ray itself takes about a minute to give up on a machine that answers nothing."""
_START_S = 60
_SHUNNED_S = 300

_lost_at: dict[str, float] = {}


def pinned_to(node: str) -> dict[str, Any]:
    """An actor's options. Actors mostly wait for each other, so they reserve no core."""
    return {"num_cpus": 0, **({"label_selector": {"ray.io/node-id": node}} if node else {})}


def living_nodes(ray: ModuleType) -> dict[str, dict[str, Any]]:
    recent = time.monotonic() - _SHUNNED_S
    shunned = {node for node, at in _lost_at.items() if at > recent}
    nodes = sorted(ray.nodes(), key=lambda each: (each["NodeManagerAddress"], each["NodeID"]))
    return {
        each["NodeID"]: each for each in nodes if each["Alive"] and each["NodeID"] not in shunned
    }


def _sentinel_class(wanted: str) -> type:
    class Sentinel:
        """A local class travels whole, so it also runs where maiaray is missing or differs."""

        def describe(self) -> tuple[str, int, int]:
            try:
                from maiaray.emulator.runtime.release import release

                if (installed := release()) != wanted:
                    return f"maiaray {installed}", 0, 0
                from maiaray.emulator.runtime.cores import usable_cores, usable_memory_bytes

                return f"maiaray {installed}", usable_cores(), usable_memory_bytes(free=True)
            except ImportError as error:
                return f"no maiaray that can be used here ({error})", 0, 0

        def ping(self) -> None:
            pass

    return Sentinel


def survey(ray: ModuleType, stack: ExitStack, names: Any) -> tuple[list[Machine], dict[str, Any]]:
    """The machines that have CPUs, and a sentinel on each. `names` gives a sentinel's options."""
    nodes = {node: each for node, each in living_nodes(ray).items() if each["Resources"].get("CPU")}
    if not nodes:
        raise HostError("No machine of the cluster has CPUs left to run chips on.")
    remote, sentinels = ray.remote(_sentinel_class(release())), {}
    for node in nodes:
        sentinels[node] = remote.options(**pinned_to(node), **names(node)).remote()
        stack.callback(end_actor, ray, sentinels[node])
    calls = {node: each.describe.remote() for node, each in sentinels.items()}
    if ray.wait(list(calls.values()), timeout=_START_S)[0]:
        ray.wait(list(calls.values()), num_returns=len(calls), timeout=_SILENCE_S)
    machines, others = [], []
    for node, call in calls.items():
        address, resources = nodes[node]["NodeManagerAddress"], nodes[node]["Resources"]
        try:
            installed, cores, free_bytes = ray.get(call, timeout=0.1)
        except ray.exceptions.RayError:
            # Ray lists a machine as alive for a while after it has gone.
            print(f"The machine {address} does not answer, and takes no chips.", file=sys.stderr)
            _lost_at[node] = time.monotonic()
            ray.kill(sentinels.pop(node))
            continue
        if installed != f"maiaray {release()}":
            others.append(f"{address} has {installed}")
        # Ray's figures know of `ray start --memory` and `--num-cpus`.
        free_bytes = min(free_bytes, int(resources.get("memory", free_bytes)))
        machines.append(Machine(node, address, min(resources["CPU"], cores), free_bytes))
    if others:
        raise InputError(
            f"This is maiaray {release()}, but {', and '.join(others)}. Install the same on every "
            "machine."
        )
    if not machines:
        raise HostError("None of the cluster's machines answers.")
    return machines, sentinels


class LostError(HostError):
    """An actor or a machine is gone, so another try may succeed."""

    run_dir: str | None = None


class Heartbeat:
    """A chip's actor may compute for minutes without a word, so a sentinel answers for it."""

    def __init__(self, ray: ModuleType, sentinels: Mapping[str, Any], nodes: Iterable[str]) -> None:
        self._ray = ray
        self._sentinels = {node: sentinels[node] for node in nodes if node in sentinels}
        self._pings = {node: self._ping(node) for node in self._sentinels}
        self._looked_s = time.monotonic()

    def _ping(self, node: str) -> tuple[Any, float]:
        return self._sentinels[node].ping.remote(), time.monotonic()

    def lost(self) -> list[str]:
        """The nodes that have stopped answering. Cheap to ask often."""
        if time.monotonic() < self._looked_s + 1:
            return []
        self._looked_s = time.monotonic()
        if not head_answers(self._ray):
            raise HostError(
                "Ray's head stopped answering, and with it all chips. It has failed, or its pod "
                "was brought down."
            )
        lost = [node for node in self._pings if not self._answers(node)]
        _lost_at.update(dict.fromkeys(lost, time.monotonic()))
        return lost

    def _answers(self, node: str) -> bool:
        call, sent_s = self._pings[node]
        try:
            self._ray.get(call, timeout=0)
        except self._ray.exceptions.GetTimeoutError:
            return time.monotonic() < sent_s + _SILENCE_S
        except self._ray.exceptions.RayError:
            return False
        self._pings[node] = self._ping(node)
        return True
