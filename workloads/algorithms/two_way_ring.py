"""An all-gather that sends half of each part one way round, and half the other.

Give this file to `maiaray collective all-gather` as its `--algorithm`.
"""

from maiaray.collectives import Collective


def all_gather(c: Collective) -> None:
    with c.step():
        c.copy(c.input, c.output[c.rank])
    for step in c.loop(c.size - 1):
        with c.step():
            for half, way in enumerate((1, -1)):
                going, coming = ((c.rank - way * (step + n)) % c.size for n in (0, 1))
                c.receive(c.output[coming].share(half, half + 1, 2), (c.rank - way) % c.size)
                c.send(c.output[going].share(half, half + 1, 2), (c.rank + way) % c.size)
