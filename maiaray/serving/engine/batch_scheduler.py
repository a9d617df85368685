"""Continuous batching on one data-parallel rank. It knows no device."""

from heapq import heapify, heappop, heappush
from typing import Any

from maiaray.emulator.sim.random_hash import scramble
from maiaray.errors import InputError
from maiaray.serving.costs.step_shape import StepShape
from maiaray.serving.engine.kv_cache import KvCache
from maiaray.serving.engine.policies import Role, SchedulerConfig
from maiaray.serving.engine.request import Request


class BatchScheduler:
    def __init__(
        self,
        number: int,
        role: Role,
        cache: KvCache,
        scheduling: SchedulerConfig,
        scheduler: Any,
        seed: int,
    ) -> None:
        self.number, self.cache, self._scheduler, self._seed = number, cache, scheduler, seed
        self._prefills, self._decodes = role != "decode", role != "prefill"
        self._max_batch, self._chunk_tokens = scheduling.max_batch, scheduling.chunk_tokens
        self._speculate = scheduling.speculate * self._decodes
        self._acceptance = int(scheduling.acceptance * (1 << 62))
        self.work = StepShape(scheduling.most_answers)
        self.queue: list[tuple[Any, int, Request]] = []
        self.batch: list[Request] = []
        """In the order of their admission."""
        self.stepping: list[Request] = []
        self.expected = 0
        """Requests whose KV is on its way here."""
        self.requests = 0
        self.evicted: list[Request] = []
        """Preempted where nothing prefills, so another must take them."""
        self.decodes = self.prefill_tokens = self.made_tokens = self.hit_tokens = 0
        self.wake_ns = 0

    @property
    def waiting(self) -> int:
        return len(self.queue)

    @property
    def running(self) -> int:
        return len(self.batch)

    @property
    def free_tokens(self) -> int:
        return (self.cache.hbm.free + self.cache.idle_blocks) * self.cache.block_tokens

    def used_tokens(self) -> int:
        hbm = self.cache.hbm
        return (hbm.count - hbm.free - self.cache.idle_blocks) * self.cache.block_tokens

    def cached_tokens(self, request: Request) -> int:
        return self.cache.matched_tokens(request.chain)

    def enqueue(self, request: Request) -> None:
        self.requests, request.scheduler = self.requests + 1, self.number
        rank = self._scheduler.rank(request)
        if rank is None:
            raise InputError("A scheduler's rank() must give something to sort by, not None.")
        heappush(self.queue, (rank, request.number, request))

    def abort(self, request: Request) -> None:
        """Whether it waits, runs or was evicted. Nothing happens if it is not here."""
        count = len(self.queue) + len(self.batch)
        self.queue = [each for each in self.queue if each[2] is not request]
        heapify(self.queue)
        if request in self.batch:
            self.cache.release(request.lease)
        for held in (self.batch, self.stepping, self.evicted):
            if request in held:
                held.remove(request)
        self.requests -= count - len(self.queue) - len(self.batch)

    def drain(self) -> list[Request]:
        """Give up all that run or wait to prefill."""
        lost, self.batch, self.stepping = self.batch, [], []
        for request in lost:
            self.cache.release(request.lease)
        while self.queue and self._prefills:
            lost.append(heappop(self.queue)[2])
        self.requests -= len(lost)
        return lost

    def admit(self) -> Any:
        """The next request that waits and a lease for it, or None if there is no room."""
        present = len(self.batch) + self.expected
        if not self.queue or present >= self._max_batch:
            return None
        request = self.queue[0][2]
        chain, tokens = request.chain if self._prefills else [], _known(request)
        # Without a block left for each that decodes, this one would soon be preempted.
        lease = self.cache.lease(chain, tokens, present * self._decodes)
        return None if lease is None else (heappop(self.queue)[2], lease)

    def begin_step(self, now_ns: int) -> None:
        """Decodes come first. Prefills share what is left of the step's tokens."""
        self.work.clear()
        self.stepping, self.wake_ns, self.prefill_tokens = [], 0, 0
        roomy = self._find_room_for_decodes()
        prefilling = False
        for request in self.batch:
            if request.lease.ready_ns > now_ns or _known(request) - request.computed > 1:
                prefilling = True
                continue
            request.chunk = 1
            self.stepping.append(request)
            for position in range(request.computed, request.computed + 1 + request.drafts):
                self.work.add(position, position + 1, True)
        self.decodes = len(self.stepping)
        if self._prefills and (prefilling or self.queue):
            self._add_prefills(now_ns, roomy or not self.batch)

    def end_step(self, now_ns: int) -> list[Request]:
        """Gives the requests that leave: those that are done, or are to decode elsewhere."""
        leaving, self.made_tokens = [], 0
        for request in self.stepping:
            request.computed += request.chunk
            made = request.computed == _known(request)
            if made:
                accepted = self._accepted(request) if request.drafts else 0
                request.computed += accepted
                request.made_tokens += 1 + accepted
                self.made_tokens += 1 + accepted
                if request.first_token_ns < 0 and self._decodes:
                    request.first_token_ns = now_ns
            if request.computed >= request.lease.next_end:
                self.cache.share(request.lease, request.computed)
            if made and (request.made_tokens == request.output_tokens or not self._decodes):
                self.batch.remove(request)
                leaving.append(request)
        self.stepping = []
        self.requests -= len(leaving)
        return leaving

    def _find_room_for_decodes(self) -> bool:
        """Whether none had to be preempted."""
        place, count = 0, len(self.batch)
        while place < len(self.batch):
            request = self.batch[place]
            place += 1
            request.drafts = 0
            if self._speculate and request.made_tokens and _known(request) - request.computed == 1:
                left = request.output_tokens - request.made_tokens - 1
                request.drafts = min(self._speculate, left)
            tokens = _known(request) + request.drafts
            if tokens > request.lease.room_tokens and not self.cache.grow(request.lease, tokens):
                self._preempt()
                place = 0
        return len(self.batch) == count

    def _preempt(self) -> None:
        victim = self._scheduler.victim(list(self.batch))
        if not any([each is victim for each in self.batch]):  # noqa: C419
            raise InputError(f"A scheduler's victim() must give a running request, not {victim!r}.")
        self.batch.remove(victim)
        self.cache.release(victim.lease)
        self.requests -= 1
        victim.preemptions += 1
        if self._prefills:
            self.enqueue(victim)
        else:
            self.evicted.append(victim)

    def _add_prefills(self, now_ns: int, admitting: bool) -> None:
        budget, place = self._chunk_tokens - self.work.rows, 0
        if self.decodes and budget > 0:
            budget = min(int(self._scheduler.prefill_tokens(self, budget)), budget)
        while place < len(self.batch) or (admitting and budget > 0 and self._take_next(now_ns)):
            request = self.batch[place]
            place += 1
            left, ready_ns = _known(request) - request.computed, request.lease.ready_ns
            if ready_ns > now_ns:
                self.wake_ns = min(self.wake_ns, ready_ns) if self.wake_ns else ready_ns
            elif budget > 0 and (left > 1 or request.chunk == 0):
                request.chunk = min(left, budget)
                self.work.add(request.computed, request.computed + request.chunk, left <= budget)
                self.stepping.append(request)
                self.prefill_tokens += request.chunk
                budget -= request.chunk

    def _take_next(self, now_ns: int) -> bool:
        admitted = self.admit()
        if admitted is None:
            return False
        request, request.lease = admitted
        request.computed, request.chunk, request.drafts = request.lease.hit_tokens, 0, 0
        if request.admitted_ns < 0:
            request.admitted_ns, request.hit_tokens = now_ns, request.lease.hit_tokens
            request.restored_tokens = request.lease.restored_tokens
            self.hit_tokens += request.hit_tokens
        self.batch.append(request)
        return True

    def _accepted(self, request: Request) -> int:
        """Each guess is right by the same chance, and counts if all before it were."""
        stream, count = scramble(self._seed, request.number), 0
        while count < request.drafts:
            if scramble(stream, request.made_tokens + count) >= self._acceptance:
                break
            count += 1
        return count


def _known(request: Request) -> int:
    return request.input_tokens + request.made_tokens
