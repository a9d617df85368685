"""Conservative synchronisation: rounds that follow communication, not time.

In a round the partitions trade packets and reports, from which each works out the same bounds on
all the others. If every packet of a launch takes one lossless direct link, a partition then runs
until the earliest arrival of a packet that it awaits. Otherwise it runs until a packet could have
crossed from another partition, sent at the earliest time at which that could send.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from maiaray.emulator.chip.lookahead import Lookahead
from maiaray.emulator.fabric.arrival_bounds import ArrivalBounds
from maiaray.emulator.fabric.network import PacketNetwork
from maiaray.emulator.fabric.transport import Nic
from maiaray.emulator.isa.expr import high, same
from maiaray.emulator.isa.program import DIRECT_PATH, SWITCHED_PATH, Program
from maiaray.emulator.runtime.channel import ZmqChannel
from maiaray.emulator.runtime.rounds import MOST_IN_A_MESH, Rounds
from maiaray.emulator.runtime.wire import Summary, SyncReport
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.emulator.sim.node_queues import NodeQueues

ALL_IDLE = -1


class Synchroniser:
    def __init__(
        self,
        network: PacketNetwork,
        nics: dict[int, Nic],
        bounds: ArrivalBounds,
        channel: ZmqChannel | None,
    ) -> None:
        self._network = network
        self._scheduler = network.scheduler
        self._nics = nics
        self._bounds = bounds
        self._partitions = max(bounds.owners) + 1
        self._rounds: Rounds | None = None
        if channel is not None:
            self._rounds = Rounds(channel, network.own, self._partitions, network.admit)
        self._tiers: NodeQueues | None = None
        """Set if only the links to one node of spines join the partitions."""
        self._has_spines = any(network.plan.wiring.tier(node) == 1 for node in network.nodes)
        self._lookaheads: dict[int, Lookahead] = {}
        self._predicted: set[int] = set()
        self.reached_ps = 0
        """The last horizon that all partitions agreed on."""

    @property
    def rounds(self) -> int:
        return self._rounds.count if self._rounds else 0

    def begin(self, programs: Sequence[Program]) -> None:
        self._predicted.clear()
        self._scheduler.stop_before(self._scheduler.now_ps)
        if isinstance(self._scheduler, NodeQueues):
            self._scheduler.chips_lead_ps = self._network.onward_ps
            if self._network.onward_ps and self._network.plan.grouped:
                self._tiers, self._scheduler.spines_lead_ps = self._scheduler, 0
        sends = [send for each in programs for send in each.sends]
        free = [send for send in sends if not same(send.arguments[1], DIRECT_PATH)]
        longest_bytes = max((high(send.inputs[0].size_bytes) for send in free), default=0)
        self._network.awaits = (
            self._partitions <= MOST_IN_A_MESH
            and self._network.plan.stays_direct(longest_bytes)
            and all(high(send.arguments[1]) < SWITCHED_PATH for send in sends)
            and not any(each.signals_other_chips for each in programs)
        )

    def exchange(self) -> bool:
        """Take part in one round and set the new horizon. False once every partition is idle."""
        assert self._rounds is not None
        outboxes, arrivals_ps = self._network.collect(), [NEVER_PS] * self._partitions
        for partition, outbox in outboxes.items():
            arrivals_ps[partition] = outbox.first_arrival_ps
        own = (
            self._report_awaited(arrivals_ps) if self._network.awaits else self._report(arrivals_ps)
        )
        if self._tiers is not None:
            leaves_ps, spines_ps = self._tiers.tiers_due_ps()
            if self._has_spines:
                own = own._replace(leaves_ps=min(leaves_ps, *arrivals_ps), spines_ps=spines_ps)
            else:
                own = own._replace(leaves_ps=leaves_ps, spines_ps=min(arrivals_ps))
        if self._partitions > MOST_IN_A_MESH:
            summary = self._rounds.over_tree(summarise({self._network.own: own}), outboxes)
            return self._run_until(self._horizon_ps(summary))
        reports = self._rounds.over_mesh(own, outboxes)
        if not self._network.awaits:
            return self._run_until(self._horizon_ps(summarise(dict(enumerate(reports)))))
        firsts_ps = _first_arrivals_ps(reports)
        due_ps = [min(each.next_ps, first) for each, first in zip(reports, firsts_ps, strict=True)]
        if min(due_ps) < NEVER_PS:
            self._scheduler.lift_horizon()
            self._await(reports, due_ps)
        return min(due_ps) < NEVER_PS

    def _horizon_ps(self, summary: Summary) -> int:
        """When the earliest send of any other partition could arrive."""
        if summary.next_ps == NEVER_PS:
            return ALL_IDLE
        send_ps = summary.other_send_ps if summary.sender == self._network.own else summary.send_ps
        crossing_ps = self._network.crossing_ps
        if self._tiers is not None:
            self._tiers.spines_lead_ps = 0
            if send_ps < min(summary.leaves_ps, summary.spines_ps) + 2 * crossing_ps:
                # The others are busy. All racks and the spines then take turns, a round trip at a
                # time, so that each chip comes into the cache half as often.
                send_ps = min(summary.spines_ps, summary.leaves_ps + crossing_ps)
                up_ps = min(summary.leaves_ps, summary.spines_ps + crossing_ps)
                self._tiers.spines_lead_ps = up_ps - send_ps
        return send_ps + crossing_ps

    def _run_until(self, horizon_ps: int) -> bool:
        if horizon_ps != ALL_IDLE:
            self.reached_ps = horizon_ps
            self._scheduler.lift_horizon()
            self._scheduler.stop_before(horizon_ps)
        return horizon_ps != ALL_IDLE

    def _report(self, arrivals_ps: list[int]) -> SyncReport:
        """Its `send_ps` is for any packet at all, unless one arrives first."""
        network, next_ps = self._network, self._scheduler.next_ps()
        send_ps = next_ps
        if not network.pending and next_ps < NEVER_PS:
            send_ps = network.timers_ps[0] if network.timers_ps else NEVER_PS
            for lookahead in self._predictions(min(next_ps, self._scheduler.horizon_ps)):
                send_ps = max(min(send_ps, lookahead.send_ps, lookahead.receive_ps), next_ps)
                if send_ps == next_ps:
                    break
        return SyncReport(next_ps, NEVER_PS, send_ps, send_ps, arrivals_ps, [])

    def _report_awaited(self, arrivals_ps: list[int]) -> SyncReport:
        next_ps, horizon_ps = self._scheduler.next_ps(), self._scheduler.horizon_ps
        resumes_ps = min(next_ps, horizon_ps)
        lookaheads = list(self._predictions(resumes_ps)) if resumes_ps < NEVER_PS else []
        return SyncReport(
            next_ps,
            horizon_ps,
            min((each.send_ps for each in lookaheads), default=0),
            min((each.receive_ps for each in lookaheads), default=0),
            arrivals_ps,
            [send for nic in self._nics.values() for send in nic.open_sends()],
        )

    def _predictions(self, resumes_ps: int) -> Iterator[Lookahead]:
        for rank, nic in self._nics.items():
            if rank not in self._lookaheads:
                self._lookaheads[rank] = Lookahead(nic.chip)
            lookahead = self._lookaheads[rank]
            # A prediction stays true, so it is renewed only when it is about to hold others back.
            soonest_ps = min(lookahead.send_ps, lookahead.receive_ps)
            stale = nic.chip.signalled or rank not in self._predicted
            if stale or soonest_ps <= resumes_ps + self._bounds.link_latency_ps:
                lookahead.predict(resumes_ps)
                nic.chip.signalled = False
                self._predicted.add(rank)
            yield lookahead

    def _await(self, reports: Sequence[SyncReport], due_ps: Sequence[int]) -> None:
        # All links have the same latency, so the fixed point takes one step: a partition that
        # is not due earlier wakes at least one link latency after the earliest of all.
        woken_ps = min(due_ps) + self._bounds.link_latency_ps
        for partition, report in enumerate(reports):
            active_ps = min(due_ps[partition], max(report.horizon_ps, woken_ps))
            self._bounds.learn(partition, active_ps, report.send_ps, report.receive_ps)
        self._bounds.open_sends = {
            (source, target, message): time_ps
            for report in reports
            for source, target, message, time_ps in report.open_sends
        }
        for nic in self._nics.values():
            nic.await_all()


def summarise(reports: Mapping[int, SyncReport]) -> Summary:
    """Of some partitions' reports. A partition could send as soon as a packet reaches it."""
    sends_ps = _first_arrivals_ps(reports.values())
    next_ps = min(*sends_ps, *(each.next_ps for each in reports.values()))
    for partition, report in reports.items():
        sends_ps[partition] = min(sends_ps[partition], report.send_ps)
    sender = sends_ps.index(min(sends_ps))
    send_ps = sends_ps.pop(sender)
    horizon_ps = max(each.horizon_ps for each in reports.values())
    return Summary(
        *(next_ps, horizon_ps, send_ps, sender, min(sends_ps, default=NEVER_PS)),
        min(each.leaves_ps for each in reports.values()),
        min(each.spines_ps for each in reports.values()),
    )


def _first_arrivals_ps(reports: Iterable[SyncReport]) -> list[int]:
    return list(map(min, zip(*(each.arrivals_ps for each in reports), strict=True)))
