"""Timeouts and selective retransmission. A fabric that can lose nothing sets no timers."""

from maiaray.emulator.fabric.egress import Egress
from maiaray.emulator.fabric.flows import Connection, Flow
from maiaray.emulator.fabric.network import DATA_TIMER, PacketNetwork
from maiaray.emulator.fabric.packets import Packet
from maiaray.emulator.fabric.transfers import NicTransfer

_DATA_TIMER = DATA_TIMER
_WAITING, _DIRECT, _SWITCHED, _THERE = range(4)
"""A packet's state at its sender."""

_BITMAP_BITS = 32
_TRIES_PER_DOUBLING = 4
_MOST_DOUBLINGS = 25
"""By then the wait outlasts any fault that ends."""

_TRIES_IF_CUT, _TRIES_IF_LOSSY = 128, 20_000


class Recovery(Egress):
    def __init__(self, network: PacketNetwork, rank: int) -> None:
        Egress.__init__(self, network, rank)
        self.timeout_ps = network.plan.system.fabric.timeout_ps
        self.longest_wait_ps = 16 * self.timeout_ps + network.plan.longest_silence_ps()
        self.most_tries = _TRIES_IF_CUT if network.plan.can_be_cut() else _TRIES_IF_LOSSY
        self.retransmits = 0
        self.unreached: set[int] = set()
        """The peers that it has given up on."""

    def backoff_ps(self, round_trip_ps: int, tries: int) -> int:
        wait_ps = self.timeout_ps
        for _ in range(min(tries // _TRIES_PER_DOUBLING, _MOST_DOUBLINGS)):
            wait_ps = min(2 * wait_ps, self.longest_wait_ps)
        return max(wait_ps, 2 * round_trip_ps)

    def gives_up(self, peer: int, tries: int) -> bool:
        if tries >= self.most_tries:
            self.unreached.add(peer)
        return tries >= self.most_tries

    def track(self, flow: Flow, send: NicTransfer, first: int) -> None:
        assert send.bitmap is not None
        assert flow.unanswered is not None
        send.bitmap[first] = _SWITCHED if flow.group.switched else _DIRECT
        flow.unanswered.append((send, first, self.events.now_ps, flow.entropy))
        self._arm(flow, self.events.now_ps)

    def retry(self, flow: Flow, position: int) -> None:
        assert flow.retries is not None
        send, first = flow.retries.popleft()
        assert send.bitmap is not None
        if send.bitmap[first] == _WAITING:
            self.write(flow, position, send, first, 1)
            self.track(flow, send, first)
            send.retransmits += 1
            self.retransmits += 1

    def expire(self, flow: Flow) -> None:
        """Queue what has had no answer in time, for the other way if that is open."""
        connection, now_ps = flow.connection, self.events.now_ps
        other = connection.direct if flow is connection.switched else connection.switched
        taker = other if other is not None and self._is_usable(other) else flow
        assert flow.unanswered is not None
        assert taker.retries is not None
        backoff_ps = self.backoff_ps(flow.round_trip_ps, connection.silences)
        flow.timed = False
        while flow.unanswered:
            send, first, sent_ps, entropy = flow.unanswered[0]
            assert send.bitmap is not None
            if send.bitmap[first] != _THERE:
                if sent_ps + backoff_ps > now_ps:
                    self._arm(flow, sent_ps)
                    break
                if connection.heard_ps < sent_ps and connection.silent_ps <= sent_ps:
                    connection.silences += 1
                    connection.silent_ps = now_ps
                if self.gives_up(connection.peer, connection.silences):
                    return
                size_bytes = self._size_bytes(send, first)
                send.bitmap[first] = _WAITING
                flow.in_flight_bytes -= size_bytes
                silent = flow.heard_ps < sent_ps
                flow.congestion.timed_out(size_bytes, silent, entropy, flow.in_flight_bytes, now_ps)
                taker.retries.append((send, first))
            flow.unanswered.popleft()
        self.send_ready(connection)

    def bitmap_word(self, receive: NicTransfer, first: int) -> int:
        """What an acknowledgement repeats, in case earlier ones were lost."""
        assert receive.bitmap is not None
        if receive.arrived == receive.packets:
            return -1
        word = 0
        for back in range(min(first + 1, _BITMAP_BITS)):
            there = receive.bitmap[first - back]
            word |= there << back
        return word

    def settle(self, send: NicTransfer, connection: Connection, answer: Packet) -> None:
        """Note each packet that an acknowledgement shows to be there."""
        assert send.bitmap is not None
        everything = answer.received < 0
        last = send.packets - 1 if everything else answer.first
        for back in range(last + 1 if everything else min(last + 1, _BITMAP_BITS)):
            state = send.bitmap[last - back]
            if state != _THERE and (everything or answer.received >> back & 1):
                send.bitmap[last - back] = _THERE
                send.arrived += 1
                flow = connection.switched if state == _SWITCHED else connection.direct
                if state != _WAITING and flow is not None:
                    flow.in_flight_bytes -= self._size_bytes(send, last - back)

    def _arm(self, flow: Flow, sent_ps: int) -> None:
        if not flow.timed:
            flow.timed = True
            backoff_ps = self.backoff_ps(flow.round_trip_ps, flow.connection.silences)
            self.at(max(sent_ps + backoff_ps, self.events.now_ps), flow.index, _DATA_TIMER)

    def _size_bytes(self, send: NicTransfer, first: int) -> int:
        return min(send.entry.work - first * self.payload_bytes, self.payload_bytes)
