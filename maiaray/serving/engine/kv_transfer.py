"""Requests on their way from the pool that prefills to the pool that decodes.

One keeps its blocks where it was prefilled until the other side has made room and its KV has
landed. So a full decode pool fills the prefill pool, which then admits no more.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from functools import partial

from maiaray.serving.engine.batch_scheduler import BatchScheduler
from maiaray.serving.engine.event_loop import EventLoop
from maiaray.serving.engine.executor import DpRank, Executor
from maiaray.serving.engine.kv_cache import Lease
from maiaray.serving.engine.request import Request
from maiaray.serving.engine.transfer_flows import Flow, Flows, TransferCost


class _Transfer:
    def __init__(self, request: Request, source: BatchScheduler, target: BatchScheduler) -> None:
        self.request, self.source, self.target = request, source, target
        self.lease: Lease | None = None
        self.flow: Flow | None = None
        self.left_ns = 0


class KvTransfer:
    def __init__(
        self,
        loop: EventLoop,
        executor: Executor,
        ranks: Mapping[BatchScheduler, DpRank],
        on_landed: Callable[[Request, BatchScheduler, BatchScheduler], None],
    ) -> None:
        self._loop, self._executor, self._ranks = loop, executor, ranks
        self._on_landed, self._flows = on_landed, Flows(loop)
        self.energy_j, self.held_back = 0.0, 0
        """The latter counts requests that found no room at once."""
        self._transfers: dict[Request, _Transfer] = {}
        self._outboxes: dict[BatchScheduler, deque[_Transfer]] = defaultdict(deque)
        """A rank's chips send one request's KV after another."""

    def begin(self, request: Request, source: BatchScheduler, target: BatchScheduler) -> None:
        transfer = self._transfers[request] = _Transfer(request, source, target)
        target.enqueue(request)
        self.admit(target)
        self.held_back += transfer.lease is None

    def admit(self, target: BatchScheduler) -> None:
        while admitted := target.admit():
            transfer = self._transfers[admitted[0]]
            transfer.lease = admitted[1]
            target.expected += 1
            self._outboxes[transfer.source].append(transfer)
            self._send(transfer.source)

    def reconsider(
        self, is_open: Callable[[BatchScheduler, BatchScheduler], bool]
    ) -> list[Request]:
        """After the faults have changed. Gives the requests that must begin again."""
        lost = [each for each in self._transfers.values() if not is_open(each.source, each.target)]
        for transfer in lost:
            self._drop(transfer)
        for source, outbox in self._outboxes.items():
            if outbox and outbox[0].flow:
                self._flows.reroute(outbox[0].flow, self._cost(outbox[0]))
            self._send(source)
        return [each.request for each in lost]

    def cancel(self, request: Request) -> BatchScheduler | None:
        """Gives the scheduler that it came from, or None if it is not on its way."""
        if (transfer := self._transfers.get(request)) is None:
            return None
        self._drop(transfer)
        self._send(transfer.source)
        return transfer.source

    def _drop(self, transfer: _Transfer) -> None:
        del self._transfers[transfer.request]
        transfer.source.cache.release(transfer.request.lease)
        transfer.target.abort(transfer.request)
        if transfer.lease is not None:
            transfer.target.cache.release(transfer.lease)
            transfer.target.expected -= 1
            transfer.target.requests -= 1
            self._outboxes[transfer.source].remove(transfer)
        if transfer.flow:
            self._flows.reroute(transfer.flow, None)
            transfer.flow = None

    def _send(self, source: BatchScheduler) -> None:
        if (outbox := self._outboxes[source]) and outbox[0].flow is None:
            transfer = outbox[0]
            transfer.flow = self._flows.start(self._cost(transfer), partial(self._land, transfer))
            transfer.left_ns = self._loop.now_ns

    def _cost(self, transfer: _Transfer) -> TransferCost:
        assert transfer.lease is not None
        ends = self._ranks[transfer.source], self._ranks[transfer.target]
        return self._executor.transfer(*ends, transfer.request, transfer.lease)

    def _land(self, transfer: _Transfer) -> None:
        request, source, target = transfer.request, transfer.source, transfer.target
        assert transfer.lease is not None
        assert transfer.flow is not None
        del self._transfers[request]
        source.cache.release(request.lease)
        request.lease = transfer.lease
        target.expected -= 1
        target.batch.append(request)
        self._outboxes[source].popleft()
        self._send(source)
        request.transfer_ns += self._loop.now_ns - transfer.left_ns
        request.transfer_bytes += transfer.flow.cost.size_bytes
        self.energy_j += transfer.flow.cost.energy_j
        # The two refer to each other, and a command seldom collects cycles.
        transfer.flow = None
        self._on_landed(request, source, target)
