"""Conservative synchronisation: rounds that follow communication, not time.

In a round all partitions trade packets and reports, from which each works out the same bounds on
all the others. If every packet of a launch takes one sound direct link, a partition then runs
until the earliest arrival of a packet that it awaits. Otherwise it runs until a flight after any
other could send anything.
"""

from collections.abc import Iterator, Sequence

from maiaray.chip.lookahead import Lookahead
from maiaray.fabric.network import Network
from maiaray.fabric.outlook import Outlook
from maiaray.fabric.transport import Nic
from maiaray.isa.expr import high, same
from maiaray.isa.program import DIRECT_PATH, SWITCHED_PATH, Program
from maiaray.runtime.channel import Channel
from maiaray.runtime.wire import Report, decode_batch, encode_batch
from maiaray.sim.events import NEVER_PS


class Synchroniser:
    def __init__(
        self, network: Network, nics: dict[int, Nic], outlook: Outlook, channel: Channel
    ) -> None:
        self._network = network
        self._agenda = network.agenda
        self._nics = nics
        self._outlook = outlook
        self._channel = channel
        self._partitions = max(outlook.owners) + 1
        self._lookaheads: dict[int, Lookahead] = {}
        self._predicted: set[int] = set()
        self.rounds = 0

    def begin(self, programs: Sequence[Program]) -> None:
        self._predicted.clear()
        self._agenda.stop_before(self._agenda.now_ps)
        sends = [send for each in programs for send in each.sends]
        free = [send for send in sends if not same(send.arguments[1], DIRECT_PATH)]
        longest_bytes = max((high(send.inputs[0].size_bytes) for send in free), default=0)
        self._network.awaits = (
            self._network.plan.stays_direct(longest_bytes)
            and all(high(send.arguments[1]) < SWITCHED_PATH for send in sends)
            and not any(each.signals_other_chips for each in programs)
        )

    def exchange(self) -> bool:
        """Take part in one round and set the new horizon. False once every partition is idle."""
        self.rounds += 1
        outgoing, arrivals_ps = self._network.collect()
        own = (
            self._report_awaited(arrivals_ps) if self._network.awaits else self._report(arrivals_ps)
        )
        reports = [own] * self._partitions
        batches = {
            partition: encode_batch(own, packets)
            for partition, packets in enumerate(outgoing)
            if partition != self._network.own
        }
        for partition, batch in self._channel.exchange(batches).items():
            reports[partition], packets = decode_batch(batch)
            for fields in packets:
                self._network.admit(fields)
        arrivals = zip(*(report.arrivals_ps for report in reports), strict=True)
        first_arrivals_ps = list(map(min, arrivals))
        due_ps = [min(a.next_ps, b) for a, b in zip(reports, first_arrivals_ps, strict=True)]
        if min(due_ps) == NEVER_PS:
            return False
        self._agenda.lift_horizon()
        if self._network.awaits:
            self._await(reports, due_ps)
        else:
            sends_ps = [min(a.send_ps, b) for a, b in zip(reports, first_arrivals_ps, strict=True)]
            del sends_ps[self._network.own]
            self._agenda.stop_before(min(sends_ps) + self._network.flight_ps)
        return True

    def _report(self, arrivals_ps: list[int]) -> Report:
        """Its `send_ps` is for any packet at all, unless one arrives first."""
        network, next_ps = self._network, self._agenda.next_ps()
        send_ps = next_ps
        if not network.pending and next_ps < NEVER_PS:
            send_ps = network.timers_ps[0] if network.timers_ps else NEVER_PS
            for lookahead in self._predictions(min(next_ps, self._agenda.horizon_ps)):
                send_ps = max(min(send_ps, lookahead.send_ps, lookahead.receive_ps), next_ps)
                if send_ps == next_ps:
                    break
        return Report(next_ps, NEVER_PS, send_ps, send_ps, arrivals_ps, [])

    def _report_awaited(self, arrivals_ps: list[int]) -> Report:
        next_ps, horizon_ps = self._agenda.next_ps(), self._agenda.horizon_ps
        resumes_ps = min(next_ps, horizon_ps)
        lookaheads = list(self._predictions(resumes_ps)) if resumes_ps < NEVER_PS else []
        return Report(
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
            if stale or soonest_ps <= resumes_ps + self._outlook.flight_ps:
                lookahead.predict(resumes_ps)
                nic.chip.signalled = False
                self._predicted.add(rank)
            yield lookahead

    def _await(self, reports: Sequence[Report], due_ps: Sequence[int]) -> None:
        # Every flight is equally short, so the fixed point takes one step: whoever is not due
        # earlier is woken no sooner than a flight after the first of all.
        woken_ps = min(due_ps) + self._outlook.flight_ps
        for partition, report in enumerate(reports):
            active_ps = min(due_ps[partition], max(report.horizon_ps, woken_ps))
            self._outlook.learn(partition, active_ps, report.send_ps, report.receive_ps)
        self._outlook.open_sends = {
            (source, target, message): time_ps
            for report in reports
            for source, target, message, time_ps in report.open_sends
        }
        for nic in self._nics.values():
            nic.await_all()
