"""Requests on their way from the pool that prefills to the pool that decodes.

One keeps its blocks where it was prefilled until the other side has made room and its KV has
landed. So a full decode pool fills the prefill pool, which then admits no more.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from maiaray.serving.engine.batch_scheduler import BatchScheduler
from maiaray.serving.engine.event_loop import EventLoop
from maiaray.serving.engine.executor import DpRank, Executor
from maiaray.serving.engine.kv_cache import Lease
from maiaray.serving.engine.request import Request
from maiaray.serving.engine.transfer_flows import Flow, Flows, TransferCost


@dataclass(eq=False)
class _Trip:
    request: Request
    source: BatchScheduler
    target: BatchScheduler
    lease: Lease | None = None
    flow: Flow | None = None
    left_ns: int = 0


class KvTransfer:
    def __init__(
        self,
        calendar: EventLoop,
        hardware: Executor,
        seats: Mapping[BatchScheduler, DpRank],
        on_landed: Callable[[Request, BatchScheduler, BatchScheduler, TransferCost, int], None],
    ) -> None:
        """`on_landed` is also told the two ends, what passed, and how long that took."""
        self._calendar, self._hardware, self._seats = calendar, hardware, seats
        self._on_landed, self._flows = on_landed, Flows(calendar)
        self.held_back = 0
        """Requests that found no room at once."""
        self._trips: dict[Request, _Trip] = {}
        self._outboxes: dict[BatchScheduler, deque[_Trip]] = defaultdict(deque)
        """A group's chips send one request's KV after another."""

    def begin(self, request: Request, source: BatchScheduler, target: BatchScheduler) -> None:
        self._trips[request] = _Trip(request, source, target)
        target.enqueue(request)
        self.admit(target)
        self.held_back += self._trips[request].lease is None

    def admit(self, target: BatchScheduler) -> None:
        while admitted := target.admit():
            trip = self._trips[admitted[0]]
            trip.lease = admitted[1]
            target.expected += 1
            self._outboxes[trip.source].append(trip)
            self._send(trip.source)

    def reconsider(
        self, is_open: Callable[[BatchScheduler, BatchScheduler], bool]
    ) -> list[Request]:
        """After the faults have changed. Gives the requests that must begin again."""
        lost = [each for each in self._trips.values() if not is_open(each.source, each.target)]
        for trip in lost:
            del self._trips[trip.request]
            trip.source.cache.release(trip.request.lease)
            if trip.lease is None:
                trip.target.withdraw(trip.request)
                continue
            trip.target.cache.release(trip.lease)
            trip.target.expected -= 1
            trip.target.requests -= 1
            self._outboxes[trip.source].remove(trip)
            if trip.flow:
                self._flows.reroute(trip.flow, None)
        for source, outbox in self._outboxes.items():
            if outbox and outbox[0].flow:
                self._flows.reroute(outbox[0].flow, self._passage(outbox[0]))
            self._send(source)
        return [each.request for each in lost]

    def _send(self, source: BatchScheduler) -> None:
        if (outbox := self._outboxes[source]) and outbox[0].flow is None:
            trip = outbox[0]
            trip.flow = self._flows.start(self._passage(trip), partial(self._land, trip))
            trip.left_ns = self._calendar.now_ns

    def _passage(self, trip: _Trip) -> TransferCost:
        assert trip.lease is not None
        ends = self._seats[trip.source], self._seats[trip.target]
        return self._hardware.passage(*ends, trip.request, trip.lease)

    def _land(self, trip: _Trip) -> None:
        request, source, target = trip.request, trip.source, trip.target
        assert trip.lease is not None
        assert trip.flow is not None
        del self._trips[request]
        source.cache.release(request.lease)
        request.lease = trip.lease
        target.expected -= 1
        target.batch.append(request)
        self._outboxes[source].popleft()
        self._send(source)
        took_ns = self._calendar.now_ns - trip.left_ns
        self._on_landed(request, source, target, trip.flow.passage, took_ns)
