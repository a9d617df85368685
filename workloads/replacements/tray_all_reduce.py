"""An all-reduce over two trays that crosses the switches once, where the shipped one does twice.

Each tray works out the whole sum for itself: every chip adds up one share, and hands that to its
neighbours over the direct links. More bytes cross the switches, so it pays only at middling sizes.

    maiaray estimate llama-3.1-8b --tp 8 --batch 48 \
        --replace workloads/replacements/tray_all_reduce.py
"""

from maiaray.collectives import Collective

TRAY = 4
LEAST_BYTES, MOST_BYTES = 224 << 10, 768 << 10


def all_reduce(c: Collective):
    if c.levels != (TRAY, 2) or not LEAST_BYTES <= c.part_bytes * c.size <= MOST_BYTES:
        return NotImplemented

    def share(parts, member):
        first = member % TRAY * c.size // TRAY
        return parts[first : first + c.size // TRAY]

    mine, total = share(c.input, c.rank), share(c.output, c.rank)
    inbox = c.scratch(slots=c.size, parts=c.size // TRAY)
    with c.step():
        for distance in c.loop(c.size):
            behind, ahead = (c.rank - distance) % c.size, (c.rank + distance) % c.size
            c.receive(inbox.at(behind, mine), behind)
            c.send(share(c.input, ahead), ahead)
        # Both trays add in the same order, and so get the same bits.
        c.add(inbox.every(mine), out=total)

    with c.step():
        first = c.rank // TRAY * TRAY
        for distance in c.loop(TRAY - 1):
            behind, ahead = (first + (c.rank + way * (distance + 1)) % TRAY for way in (-1, 1))
            c.receive(share(c.output, behind), behind)
            c.send(total, ahead, switched=False)
    return None
