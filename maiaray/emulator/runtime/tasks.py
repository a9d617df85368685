"""A parallel map, as Ray tasks or in this process."""

import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from maiaray.emulator.runtime.backends import Where
from maiaray.emulator.runtime.interrupts import interrupts_noted
from maiaray.emulator.runtime.placement import count_actors
from maiaray.emulator.runtime.ray.actor_pool import ActorPool, open_actor_pool
from maiaray.emulator.runtime.ray.connection import cleaned_up, head_answers
from maiaray.emulator.runtime.ray.embedded import HIDDEN
from maiaray.emulator.runtime.ray.machines import Heartbeat, LostError, pinned_to
from maiaray.emulator.runtime.ray.named_pods import leased
from maiaray.errors import MaiarayError


class Tasks:
    """Calls `work(item)`. Ray starts when it is first needed, and a worker unpacks `work` once."""

    def __init__(
        self,
        work: Callable[[Any], Any],
        where: Where,
        stack: ExitStack,
        check_interrupt: Callable[[], None],
    ) -> None:
        self._work, self._where, self._stack = work, where, stack
        self._check_interrupt = check_interrupt
        self._pool: ActorPool | None = None
        self._running: dict[Any, tuple[int, str]] = {}

    def map(self, items: Sequence[Any]) -> Iterator[tuple[int, Any]]:
        """Each item's place and its result, as they come."""
        if not items or self._where.actors == "none":
            yield from enumerate(map(self._work, items))
            return
        ray, waiting = self._connected().ray, list(enumerate(items))[::-1]
        while waiting or self._running:
            while waiting and self._free:
                (place, item), node = waiting.pop(), self._free.pop()
                call = self._remote.options(**pinned_to(node), max_retries=0)
                self._running[call.remote(self._packed, pickle.dumps(item))] = place, node
            self._check_interrupt()
            if self._heartbeat.lost():
                raise LostError("A machine stopped answering. --retries goes on with the others.")
            for ready in ray.wait(list(self._running), timeout=1)[0]:
                place, node = self._running.pop(ready)
                self._free.append(node)
                yield place, self._result(ready)

    def in_order(self, items: Sequence[Any], on_result: Callable[[], None]) -> list[Any]:
        """The results, once all have come."""
        results: list[Any] = [None] * len(items)
        for place, result in self.map(items):
            results[place] = result
            on_result()
        return results

    def _connected(self) -> ActorPool:
        if self._pool is None:
            where, stack = self._where, self._stack
            pod = where.pod
            pool = stack.enter_context(leased(pod, where.address)) if isinstance(pod, str) else pod
            self._pool = pool = pool or open_actor_pool(where.address, stack)
            # Round robin over machines, so a few workers are spread over all.
            cores = sorted((n, m.node) for m in pool.machines for n in range(max(int(m.cores), 1)))
            automatic = where.actors in ("auto", "per-chip")
            count = len(cores) if automatic else count_actors(where.actors, 4 * len(cores), False)
            self._free = [cores[n % len(cores)][1] for n in range(count)]
            self._heartbeat = Heartbeat(pool.ray, pool.sentinels, self._free)
            self._remote = pool.ray.remote(_task_function())
            self._packed = pool.ray.put(pool.ray.cloudpickle.dumps(self._work))
            stack.callback(self._cancel, pool)
        return self._pool

    def _result(self, ready: Any) -> Any:
        ray = self._connected().ray
        try:
            result = pickle.loads(ray.get(ready))
        except ray.exceptions.RayTaskError as error:
            raise error.cause from error
        except ray.exceptions.RayError as error:
            raise LostError(
                "A worker's process ended. If memory ran out, try fewer --actors."
            ) from error
        if isinstance(result, MaiarayError):
            raise result
        return result

    def _cancel(self, pool: ActorPool) -> None:
        for call in self._running if self._running and head_answers(pool.ray) else ():
            with suppress(pool.ray.exceptions.RayError):
                pool.ray.cancel(call, force=True)


@contextmanager
def parallel_tasks(work: Callable[[Any], Any], where: Where) -> Iterator[Tasks]:
    with interrupts_noted() as check_interrupt, cleaned_up() as stack:
        yield Tasks(work, where, stack, check_interrupt)


def _task_function(hidden: str = HIDDEN) -> Callable[[bytes, bytes], bytes]:
    def task(work: bytes, item: bytes) -> bytes:
        """A local function travels whole, so it can show Arrow to a worker before any import."""
        sys.path[:] = [each for each in sys.path if Path(each).name != hidden]
        from maiaray.emulator.runtime.tasks import run_packed  # noqa: PLW0406

        return run_packed(work, item)

    return task


def run_packed(work: bytes, item: bytes) -> bytes:
    try:
        return pickle.dumps(_unpacked(work)(pickle.loads(item)))
    except MaiarayError as error:
        return pickle.dumps(error)


@lru_cache(1)
def _unpacked(work: bytes) -> Any:
    return pickle.loads(work)
