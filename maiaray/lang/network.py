"""The queues of sends and receives."""

from typing import Unpack

from maiaray.emulator.isa.expr import Int
from maiaray.emulator.isa.program import ANY_PATH, DIRECT_PATH, EngineKind, Opcode, Queue
from maiaray.lang.argument_checks import fixed, whole
from maiaray.lang.draft import Draft
from maiaray.lang.engines import EngineQueue, SyncOptions
from maiaray.lang.tensor import Tensor


class Network:
    """The chip's first channel. `network[1]` is the second.

    The n-th send to a chip on a channel meets that chip's n-th receive from here on it.
    """

    def __init__(self, draft: Draft, queue: Queue) -> None:
        self._draft = draft
        self._queue = queue
        self.sends = EngineQueue(draft, queue._replace(engine=EngineKind.SEND))
        self.receives = EngineQueue(draft, queue._replace(engine=EngineKind.RECEIVE))

    def __getitem__(self, channel: int) -> "Network":
        return Network(self._draft, self._queue._replace(lane=fixed(channel, "a channel")))

    def send(
        self,
        source: Tensor,
        peer: Int,
        *,
        priority: int = 0,
        switched: Int | None = None,
        **options: Unpack[SyncOptions],
    ) -> None:
        """`priority` holds on this chip and in the network.

        Chips with direct links use those, and the switches too for a long message. `switched`
        true or false keeps it to one of the two, for as long as that works.
        """
        self.sends._own(source)
        known = self._draft.require_rank(peer)
        path = ANY_PATH if switched is None else DIRECT_PATH + whole(whole(switched) != 0)
        self.sends._issue(
            Opcode.SEND, [source], [], [peer, path], known, options, priority=priority
        )

    def receive(
        self,
        target: Tensor,
        peer: Int,
        *,
        broadcast: bool = False,
        priority: int = 0,
        **options: Unpack[SyncOptions],
    ) -> None:
        """With `broadcast`, the message lands in `target` in every cluster's SRAM."""
        self.receives._own(target)
        targets = target._in_every_cluster("broadcast") if broadcast else [target]
        known = self._draft.require_rank(peer)
        self.receives._issue(Opcode.RECEIVE, [], targets, [peer], known, options, priority=priority)
