"""Conservative synchronisation: rounds that follow communication, not time.

In a round all partitions trade packets and reports, from which each works out the same bounds on
all the others. If every packet of a launch takes one lossless direct link, a partition then runs
until the earliest arrival of a packet that it awaits. Otherwise it runs until one link latency
after the earliest time at which any other could send.
"""

from collections.abc import Iterator, Sequence

from maiaray.emulator.chip.lookahead import Lookahead
from maiaray.emulator.fabric.arrival_bounds import ArrivalBounds
from maiaray.emulator.fabric.network import PacketNetwork
from maiaray.emulator.fabric.transport import Nic
from maiaray.emulator.isa.expr import high, same
from maiaray.emulator.isa.program import DIRECT_PATH, SWITCHED_PATH, Program
from maiaray.emulator.runtime.channel import HUB, MOST_IN_A_MESH, ZmqChannel, peers_of
from maiaray.emulator.runtime.wire import Fields, SyncReport, decode_batch, decode_bundle, encode
from maiaray.emulator.sim.events import NEVER_PS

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
        self._channel = channel
        self._partitions = max(bounds.owners) + 1
        self._lookaheads: dict[int, Lookahead] = {}
        self._predicted: set[int] = set()
        self.rounds = 0
        self.reached_ps = 0
        """The last horizon that all partitions agreed on."""

    def begin(self, programs: Sequence[Program]) -> None:
        self._predicted.clear()
        self._scheduler.stop_before(self._scheduler.now_ps)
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
        assert self._channel is not None
        self.rounds += 1
        outgoing, arrivals_ps = self._network.collect()
        own = (
            self._report_awaited(arrivals_ps) if self._network.awaits else self._report(arrivals_ps)
        )
        if self._partitions > MOST_IN_A_MESH:
            return self._run_until(self._through_hub(own, outgoing))
        reports = [own] * self._partitions
        batches = {
            partition: encode(own, packets)
            for partition, packets in enumerate(outgoing)
            if partition != self._network.own
        }
        for partition, batch in self._channel.exchange(batches).items():
            reports[partition] = decode_batch(batch, self._partitions, self._network.admit)
        if not self._network.awaits:
            return self._run_until(self._horizons_ps(reports)[self._network.own])
        firsts_ps = _first_arrivals_ps(reports)
        due_ps = [min(each.next_ps, first) for each, first in zip(reports, firsts_ps, strict=True)]
        if min(due_ps) < NEVER_PS:
            self._scheduler.lift_horizon()
            self._await(reports, due_ps)
        return min(due_ps) < NEVER_PS

    def _through_hub(self, own: SyncReport, outgoing: Sequence[Sequence[Fields]]) -> int:
        """All tell the hub, which answers each with its packets and its horizon."""
        assert self._channel is not None
        brief, count = own._replace(arrivals_ps=[]), self._partitions
        sent = [(to, encode(brief, packets)) for to, packets in enumerate(outgoing) if packets]
        if self._network.own != HUB:
            self._channel.exchange({HUB: encode(own, sent)})
            answer, received = decode_bundle(self._channel.exchange({HUB: b""})[HUB], 0, count)
            horizon_ps = answer.horizon_ps
        else:
            others = peers_of(HUB, self._partitions)
            bundles = self._channel.exchange(dict.fromkeys(others, b""))
            told = [(own, sent), *(decode_bundle(bundles[each], count, count) for each in others)]
            horizons_ps = self._horizons_ps([each for each, _ in told])
            inboxes: list[list[tuple[int, bytes]]] = [[] for _ in told]
            for sender, (_, batches) in enumerate(told):
                for to, batch in batches:
                    inboxes[to].append((sender, batch))
            answers = [SyncReport(0, each, 0, 0, [], []) for each in horizons_ps]
            self._channel.exchange({n: encode(answers[n], inboxes[n]) for n in others})
            horizon_ps, received = horizons_ps[HUB], inboxes[HUB]
        for _, batch in received:
            decode_batch(batch, 0, self._network.admit)
        return horizon_ps

    def _horizons_ps(self, reports: Sequence[SyncReport]) -> list[int]:
        """For each partition, one link latency after the earliest send of any other."""
        firsts_ps = _first_arrivals_ps(reports)
        if min(*firsts_ps, *(each.next_ps for each in reports)) == NEVER_PS:
            return [ALL_IDLE] * len(reports)
        sends_ps = list(map(min, (each.send_ps for each in reports), firsts_ps))
        soonest, second = sorted(sends_ps)[:2]
        link_latency_ps = self._network.link_latency_ps
        return [(second if each == soonest else soonest) + link_latency_ps for each in sends_ps]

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


def _first_arrivals_ps(reports: Sequence[SyncReport]) -> list[int]:
    return list(map(min, zip(*(each.arrivals_ps for each in reports), strict=True)))
