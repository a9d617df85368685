"""Takes requests through a deployment: routes them, hands them over, and outlives faults."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from maiaray.emulator.fabric.faults import Fault
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.errors import InputError
from maiaray.serving.engine import request_table
from maiaray.serving.engine.arrivals import Arrivals
from maiaray.serving.engine.batch_scheduler import BatchScheduler
from maiaray.serving.engine.deployment import Fleet, KvCapacity
from maiaray.serving.engine.event_loop import EventLoop
from maiaray.serving.engine.executor import DpRank, Executor
from maiaray.serving.engine.host_link import HostLink
from maiaray.serving.engine.kv_cache import KvCache
from maiaray.serving.engine.kv_transfer import KvTransfer
from maiaray.serving.engine.policies import ByCache, Router, Scheduler
from maiaray.serving.engine.replica import Replica
from maiaray.serving.engine.request import Request
from maiaray.serving.engine.scheduler_config import Role
from maiaray.serving.engine.steady_state import Snapshot, cached_run_tokens
from maiaray.serving.engine.step_log import StepLog
from maiaray.serving.engine.transfer_flows import TransferCost
from maiaray.serving.workload.prefixes import Chains
from maiaray.serving.workload.requests import NONE, NS_PER_S, Requests

LATEST_FAULT_PS = 4 * 10**18


@dataclass(frozen=True)
class Conditions:
    """All about a run but its deployment."""

    requests: Requests
    concurrency: int | None = None
    scheduler: Scheduler = field(default_factory=Scheduler)
    router: Router = field(default_factory=ByCache)
    faults: Sequence[Fault] = ()
    seed: int = 0
    warm_up: int = 0
    """Arrivals before the measured span, which ends at the last one. With none, all is measured."""


class Engine:
    def __init__(
        self,
        fleet: Fleet,
        rooms: Mapping[Role, KvCapacity],
        hardware: Executor,
        conditions: Conditions,
        step_sink: Callable[[Any], None] | None = None,
    ) -> None:
        self.fleet, self.rooms, self._hardware = fleet, rooms, hardware
        self.calendar, self.ledger = EventLoop(), request_table.RequestTable(conditions.requests)
        self._conditions, self.transfer_energy_j = conditions, 0.0
        self._software = fleet.model.fabric.software
        self._split = fleet.roles[0] == "prefill"
        self._limits = rooms[fleet.roles[0]].tokens, rooms[fleet.roles[-1]].tokens
        self._routers = deepcopy(conditions.router), deepcopy(conditions.router)
        requests = conditions.requests
        self._lengths = requests.input_tokens.data, requests.output_tokens.data
        self._chains = Chains(requests) if fleet.rules.prefix_cache else None
        self._arrivals = Arrivals(requests, conditions.concurrency, self.calendar, self._arrive)
        self.seats: dict[BatchScheduler, DpRank] = {}
        self.host_links: list[HostLink] = []
        scheduler = deepcopy(conditions.scheduler)
        self.replicas = [self._replica(n, scheduler, step_sink) for n in range(len(fleet.roles))]
        self.handover = KvTransfer(self.calendar, hardware, self.seats, self._landed)
        self.snapshots: list[Snapshot] = []
        """At the two ends of the measured span."""
        self._span_ends: list[int] = []
        if conditions.warm_up:
            roots = np.flatnonzero(requests.parent == NONE)
            self._span_ends = roots[[conditions.warm_up - 1, -1]].tolist()
            if run_tokens := cached_run_tokens(requests) * fleet.rules.prefix_cache:
                for group in self.seats:
                    group.cache.fill_with_stale_runs(run_tokens)
        self._entrances: list[BatchScheduler] = []
        self._onward: dict[int, list[BatchScheduler]] = {}
        """For each replica that prefills, the groups that it can hand requests to."""
        self._parked: list[Request] = []
        edges_ps = {ps for each in conditions.faults for ps in (each.start_ps, each.end_ps)}
        self._changes_ns = sorted({0, *(ps // 1000 for ps in edges_ps if ps < NEVER_PS)})
        for time_ns in self._changes_ns:
            self.calendar.at(time_ns, self._change_faults)
        self._arrivals.begin()
        self.least_ns = self._arrivals.last_known_ns()
        """For which the run is sure to last."""

    def energy_j(self) -> float:
        """Of the chips so far, idle time included."""
        static_watts = sum(each.power.static_watts for each in self.fleet.kinds)
        return (
            sum(each.energy_j for each in self.replicas)
            + sum(each.energy_j for each in self.host_links)
            + self.transfer_energy_j
            + static_watts * (self.calendar.now_ns / NS_PER_S)
        )

    def _replica(self, number: int, scheduler: Scheduler, sink: Any) -> Replica:
        role, groups = self.fleet.roles[number], []
        room, seed = self.rooms[role], self._conditions.seed
        for member in range(self.fleet.model.parts[number].layout.members):
            link = HostLink(
                self.calendar, partial(self._hardware.swap, DpRank(number, member)), room
            )
            cache = KvCache(room.block_tokens, room.blocks, room.host_blocks, link.swap)
            groups.append(
                BatchScheduler(len(self.seats), role, cache, self.fleet.rules, scheduler, seed)
            )
            self.seats[groups[-1]] = DpRank(number, member)
            self.host_links.append(link)
        on_room = self._found_room if role == "decode" else None
        log = sink and StepLog(number, sink)
        replica = Replica(number, groups, self.calendar, log, self._leave, on_room)
        host = self.fleet.model.parts[number].system.software
        replica.host_ns, replica.sequence_ns = host.step_ps / 1000, host.sequence_ps / 1000
        return replica

    def _arrive(self, number: int) -> None:
        if number in self._span_ends:
            queued = [each[2].number for group in self.seats for each in group.queue]
            misses = tuple(self.ledger.misses)
            now_ns = self.calendar.now_ns
            self.snapshots.append(Snapshot(now_ns, self.energy_j(), number, queued, misses))
        prompt, answer = self._lengths[0][number], self._lengths[1][number]
        session = self._conditions.requests.session[number]
        request = Request(number, session, self.calendar.now_ns, prompt, answer)
        if not (prompt and answer):
            self._end(request, request_table.EMPTY)
        elif prompt + answer - 1 > self.fleet.model.config.max_context:
            self._end(request, request_table.BEYOND_CONTEXT)
        elif prompt + answer - 1 > self._limits[1]:
            self._end(request, request_table.BEYOND_KV)
        else:
            if self._chains:
                request.chain = self._chains.of(number)
            if delay_ns := self._software.request_ps // 1000:
                self.calendar.at(self.calendar.now_ns + delay_ns, partial(self._submit, request))
            else:
                self._submit(request)

    def _submit(self, request: Request) -> None:
        if request.input_tokens + request.made_tokens > self._limits[0]:
            self._end(request, request_table.BEYOND_KV)
        elif self._entrances:
            group = self._choose(0, request, self._entrances)
            request.prefill_replica = self.seats[group].replica
            group.enqueue(request)
            self._wake(group)
        elif self.calendar.now_ns < self._changes_ns[-1]:
            self._parked.append(request)
        else:
            self._end(request, request_table.NO_REPLICA)

    def _choose(self, pool: int, request: Request, groups: list[BatchScheduler]) -> BatchScheduler:
        chosen = self._routers[pool].choose(request, groups[:])
        if not isinstance(chosen, BatchScheduler) or chosen not in groups:
            raise InputError(f"A router's choose() must give one of the replicas, not {chosen!r}.")
        return chosen

    def _leave(self, group: BatchScheduler, request: Request) -> None:
        replica = self.seats[group].replica
        if request.made_tokens == request.output_tokens:
            group.cache.release(request.lease)
            request.decode_replica = replica
            self._note_first_token(request)
            self._end(request, 0)
        elif targets := self._onward[replica]:
            self.handover.begin(request, group, self._choose(1, request, targets))
        else:
            group.cache.release(request.lease)
            request.restarts += 1
            self._submit(request)

    def _landed(
        self,
        request: Request,
        source: BatchScheduler,
        target: BatchScheduler,
        passage: TransferCost,
        took_ns: int,
    ) -> None:
        self.ledger.transfer_ns[request.number] += took_ns
        self.ledger.transfer_bytes[request.number] += passage.size_bytes
        self.transfer_energy_j += passage.energy_j
        self._note_first_token(request)
        self._wake(source)
        self._wake(target)

    def _found_room(self, group: BatchScheduler) -> None:
        while group.evicted:
            self._submit(group.evicted.pop())
        self.handover.admit(group)

    def _note_first_token(self, request: Request) -> None:
        if request.first_token_ns < 0:
            request.first_token_ns = self.calendar.now_ns

    def _wake(self, group: BatchScheduler) -> None:
        self.replicas[self.seats[group].replica].wake()

    def _end(self, request: Request, reason: int) -> None:
        self.ledger.close(request, self.calendar.now_ns, reason)
        self._arrivals.ended(request.number, request.arrival_ns)
        if self.ledger.ended == len(self.ledger.requests):
            self.calendar.stop()

    def _change_faults(self) -> None:
        now_ns, hardware = self.calendar.now_ns, self._hardware
        hardware.suffer([each for each in self._conditions.faults if _holds(each, now_ns)])
        lost: list[Request] = []
        for replica in self.replicas:
            replica.stepper = hardware.stepper(replica.number, replica.groups)
            lost += replica.fail() if replica.stepper is None else []
        up = [each for each in self.replicas if each.stepper is not None]
        takers = [each for each in up if self.fleet.roles[each.number] == "decode"]
        self._onward = {
            giver.number: [
                g
                for each in takers
                if hardware.reaches(giver.number, each.number)
                for g in each.groups
            ]
            for giver in up
            if giver not in takers
        }
        self._entrances = [
            group
            for number, onward in self._onward.items()
            if onward or not self._split
            for group in self.replicas[number].groups
        ]
        lost += self.handover.reconsider(
            lambda source, target: target in self._onward.get(self.seats[source].replica, ())
        )
        for group, seat in self.seats.items():
            if self.replicas[seat.replica].stepper is None:
                group.cache.forget_all()
            self._wake(group)
        for request in lost:
            request.restarts += 1
        lost, self._parked = lost + self._parked, []
        for request in sorted(lost, key=lambda each: (each.arrival_ns, each.number)):
            self._submit(request)


def _holds(fault: Fault, now_ns: int) -> bool:
    over = fault.end_ps < NEVER_PS and fault.end_ps // 1000 <= now_ns
    return fault.start_ps // 1000 <= now_ns and not over
