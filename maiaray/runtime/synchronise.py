"""Conservative synchronisation: rounds that follow communication, not time.

A partition runs until the earliest possible arrival of a packet that it awaits. Then all trade
packets and reports, from which each works out the same bounds on all the others.
"""

from collections.abc import Sequence

from maiaray.chip.lookahead import Lookahead
from maiaray.fabric.outlook import Outlook
from maiaray.fabric.packets import Packet
from maiaray.fabric.transport import Nic
from maiaray.runtime.channel import Channel
from maiaray.runtime.wire import Report, decode_batch, encode_batch
from maiaray.sim.events import NEVER_PS, EventQueue


class Synchroniser:
    def __init__(
        self, events: EventQueue, nics: dict[int, Nic], outlook: Outlook, channel: Channel
    ) -> None:
        self._events = events
        self._nics = nics
        self._outlook = outlook
        self._channel = channel
        self._partitions = max(outlook.owners) + 1
        self._lookaheads = [Lookahead(nic.chip) for nic in nics.values()]
        self.rounds = 0

    def begin(self, start_ps: int) -> None:
        for lookahead in self._lookaheads:
            lookahead.predict(start_ps)

    def exchange(self) -> bool:
        """Take part in one round and set the new horizon. False once every partition is idle."""
        self.rounds += 1
        outgoing: list[list[Packet]] = [[] for _ in range(self._partitions)]
        for nic in self._nics.values():
            for packet in nic.outbox:
                outgoing[self._outlook.owners[packet.target]].append(packet)
            nic.outbox = []
        own = self._report(outgoing)
        reports = [own] * self._partitions
        batches = {
            partition: encode_batch(own, packets)
            for partition, packets in enumerate(outgoing)
            if partition != self._outlook.own
        }
        for partition, batch in self._channel.exchange(batches).items():
            reports[partition], packets = decode_batch(batch)
            for packet in packets:
                self._nics[packet.target].deliver(packet)
        return self._set_horizon(reports)

    def _report(self, outgoing: list[list[Packet]]) -> Report:
        next_ps, horizon_ps = self._events.next_ps(), self._events.horizon_ps
        resumes_ps = min(next_ps, horizon_ps)
        for lookahead in self._lookaheads if resumes_ps < NEVER_PS else ():
            # A prediction stays true, so it is renewed only when it is about to hold others back.
            if min(lookahead.send_ps, lookahead.receive_ps) <= resumes_ps + self._outlook.flight_ps:
                lookahead.predict(resumes_ps)
        return Report(
            next_ps,
            horizon_ps,
            min(lookahead.send_ps for lookahead in self._lookaheads),
            min(lookahead.receive_ps for lookahead in self._lookaheads),
            [min((each.arrival_ps for each in packets), default=NEVER_PS) for packets in outgoing],
            [send for nic in self._nics.values() for send in nic.open_sends()],
        )

    def _set_horizon(self, reports: Sequence[Report]) -> bool:
        arrivals = zip(*(report.arrivals_ps for report in reports), strict=True)
        due_ps = [
            min(each.next_ps, *theirs) for each, theirs in zip(reports, arrivals, strict=True)
        ]
        if min(due_ps) == NEVER_PS:
            return False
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
        self._events.horizon_ps = NEVER_PS
        for nic in self._nics.values():
            nic.await_all()
        return True
