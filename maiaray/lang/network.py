"""The queues of sends and receives."""

from typing import Unpack

from maiaray.isa.expr import Int
from maiaray.isa.program import Engine, Opcode, Queue, Requirement
from maiaray.lang.draft import Draft, fixed, require, whole
from maiaray.lang.engines import EngineQueue, Options
from maiaray.lang.tensor import Tensor


class Network:
    """The chip's first channel. `network[1]` is the second.

    The n-th send to a chip on a channel meets that chip's n-th receive from here on it.
    """

    def __init__(self, draft: Draft, chips: int, queue: Queue) -> None:
        self._draft = draft
        self._chips = chips
        self._queue = queue
        self.sends = EngineQueue(draft, queue._replace(engine=Engine.SEND))
        self.receives = EngineQueue(draft, queue._replace(engine=Engine.RECEIVE))

    def __getitem__(self, channel: int) -> "Network":
        return Network(
            self._draft, self._chips, self._queue._replace(lane=fixed(channel, "a channel"))
        )

    def send(self, source: Tensor, peer: Int, **options: Unpack[Options]) -> None:
        self.sends._own(source)
        self.sends._issue(Opcode.SEND, [source], [], [peer], self._known(peer), options)

    def receive(self, target: Tensor, peer: Int, **options: Unpack[Options]) -> None:
        self.receives._own(target)
        self.receives._issue(Opcode.RECEIVE, [], [target], [peer], self._known(peer), options)

    def _known(self, peer: Int) -> tuple[Requirement, ...]:
        peer, message = whole(peer), "there is no chip {} among the kernel's {}."
        return require((peer >= 0) * (peer < self._chips), message, peer, self._chips)
