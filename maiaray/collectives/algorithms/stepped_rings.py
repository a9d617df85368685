"""The weighted rings as plain sends and receives: a slice's step waits for all of its last.

So each pays the whole handshake, which is how the Maia 200 paper describes its first ring.
"""

from collections.abc import Callable

from maiaray.collectives.algorithms import multi_ring
from maiaray.collectives.recording import Collective


def _stepped(write: Callable[[Collective], None]) -> Callable[[Collective], None]:
    def algorithm(c: Collective) -> None:
        c._in_lockstep = True
        write(c)

    return algorithm


all_gather = _stepped(multi_ring.all_gather)
reduce_scatter = _stepped(multi_ring.reduce_scatter)
all_reduce = _stepped(multi_ring.all_reduce)
broadcast = _stepped(multi_ring.broadcast)
