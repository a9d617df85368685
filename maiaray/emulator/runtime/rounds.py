"""Who tells whom what in a round. Packets always go straight to the partition that they are for.

A few partitions each send all the others their report, which takes one hop. More reduce their
bounds up a tree, and the result comes down again. Nobody then knows who has packets for it, so:

- A batch to a peer with which no packets passed in the last round is an opening. Its sender waits
  for the receipt before it reports, so every opening has arrived when the result comes down.
- Peers between which packets did pass both know it, and each expects a batch of the other.
"""

from collections.abc import Callable, Mapping
from typing import Any

from maiaray.emulator.fabric.outbox import Outbox
from maiaray.emulator.runtime.channel import ZmqChannel
from maiaray.emulator.runtime.wire import (
    DAMAGE,
    DOWN,
    FOLLOWING,
    MESH,
    OPENING,
    RECEIPT,
    UP,
    Batch,
    Summary,
    SyncReport,
    damaged,
    decode,
    encode,
)

MOST_IN_A_MESH = 8
CHILDREN = 4

_NOTHING = Outbox()


class Rounds:
    def __init__(
        self, channel: ZmqChannel, own: int, partitions: int, admit: Callable[[Any, Any], None]
    ) -> None:
        """`admit` takes a batch's records and payloads, and raises if they are wrong."""
        self._channel, self._own, self._partitions, self._admit = channel, own, partitions, admit
        self._parent = (own - 1) // CHILDREN
        self._children = range(CHILDREN * own + 1, min(CHILDREN * (own + 1) + 1, partitions))
        self._in_tree = {self._parent, *self._children}
        """Their packets go with the bounds."""
        self._partners: set[int] = set()
        """The others with which packets passed in the last round."""
        self.count = 0
        self._outboxes: Mapping[int, Outbox] = {}
        self._received: dict[tuple[int, int], Batch] = {}
        """By sender and kind."""
        self._early: list[Batch] = []
        """From peers that are a round ahead. None can be further."""

    def over_mesh(self, report: SyncReport, outboxes: Mapping[int, Outbox]) -> list[SyncReport]:
        """Every partition's report."""
        everyone = range(self._partitions)
        self._begin(outboxes)
        bare = encode(Batch(MESH, self._own, self.count, report, b"", []))
        for peer in everyone:
            if peer in outboxes:
                self._send(peer, MESH, report)
            elif peer != self._own:
                self._channel.send(peer, bare)
        try:
            reports = [report if n == self._own else self._await(n, MESH) for n in everyone]
            self._end()
        except DAMAGE as error:
            raise damaged(error) from error
        return reports

    def over_tree(self, summary: Summary, outboxes: Mapping[int, Outbox]) -> Summary:
        """The summary of all partitions."""
        self._begin(outboxes)
        opened = outboxes.keys() - self._in_tree - self._partners
        for peer in opened:
            self._send(peer, OPENING)
        for peer in self._partners:
            self._send(peer, FOLLOWING)
        try:
            for peer in opened:
                self._await(peer, RECEIPT)
            for child in self._children:
                summary = summary.merged(self._await(child, UP))
            if self._own:
                self._send(self._parent, UP, summary)
                summary = self._await(self._parent, DOWN)
            for child in self._children:
                self._send(child, DOWN, summary)
            for peer in self._partners:
                self._await(peer, FOLLOWING)
            heard = {each.sender for each in self._received.values() if each.records}
            self._partners = (heard | outboxes.keys()) - self._in_tree
            self._end()
        except DAMAGE as error:
            raise damaged(error) from error
        return summary

    def _begin(self, outboxes: Mapping[int, Outbox]) -> None:
        self.count += 1
        self._outboxes = outboxes

    def _send(self, peer: int, kind: int, bounds: object = None) -> None:
        outbox = _NOTHING if kind == RECEIPT else self._outboxes.get(peer, _NOTHING)
        batch = Batch(kind, self._own, self.count, bounds, outbox.records, outbox.payloads)
        self._channel.send(peer, encode(batch))

    def _await(self, peer: int, kind: int) -> Any:
        """The bounds in that peer's batch of this round."""
        while (peer, kind) not in self._received:
            if self._early and self._early[0].round == self.count:
                batch = self._early.pop(0)
            else:
                batch = decode(self._channel.receive(), self._partitions)
            if batch.round == self.count + 1:
                self._early.append(batch)
            elif batch.round != self.count or (batch.sender, batch.kind) in self._received:
                raise ValueError("it is out of turn")
            else:
                self._received[batch.sender, batch.kind] = batch
                if batch.kind == OPENING:
                    self._send(batch.sender, RECEIPT)
        return self._received[peer, kind].bounds

    def _end(self) -> None:
        """Admit the packets, in an order that does not depend on the host's timing."""
        received, self._received, self._outboxes = self._received, {}, {}
        for _, batch in sorted(received.items()):
            if batch.records or batch.payloads:
                self._admit(batch.records, batch.payloads)
