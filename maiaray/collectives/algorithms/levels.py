"""Exchanges by levels: ranks are numbers in a mixed radix, and each step varies one digit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from maiaray.collectives.meanings import Meaning
from maiaray.collectives.recording import Collective, Parts
from maiaray.collectives.topology import Topology
from maiaray.lang import Int, ceil_div


class RadixLevel(NamedTuple):
    c: Collective
    radix: int
    stride: int

    @property
    def digit(self) -> Int:
        return self.c.rank // self.stride % self.radix

    @property
    def room(self) -> int:
        """The most parts that a member is left with after this level."""
        return ceil_div(self.c.size, self.stride * self.radix)

    @property
    def switched(self) -> bool | None:
        return keeps_direct(self.c, self.stride * self.radix)

    def peer(self, digit: Int) -> Int:
        return self.c.rank + (digit - self.digit) * self.stride

    def cut(self, parts: Parts, digit: Int) -> Parts:
        """A digit's share: contiguous for a flat vector, and otherwise the parts that it owns."""
        if self.c._meaning.flat:
            return parts[digit * self.room : (digit + 1) * self.room]
        return parts[digit :: self.radix]


def keeps_direct(c: Collective, members: int) -> bool | None:
    """A send's `switched`: in a large group, directly linked peers keep off the switches."""
    return False if members > c._topology.system.tray.chips + 1 else None


def levels_of(c: Collective, radices: Sequence[int]) -> list[RadixLevel]:
    return [RadixLevel(c, radix, math.prod(radices[:n])) for n, radix in enumerate(radices)]


def own_parts(levels: Sequence[RadixLevel], parts: Parts) -> Parts:
    for level in levels:
        parts = level.cut(parts, level.digit)
    return parts


def reduce_down(c: Collective, levels: Sequence[RadixLevel], held: Parts, out: Parts) -> None:
    for level in levels:
        mine, inbox = level.cut(held, level.digit), c.scratch(level.radix - 1, level.room)
        total = out if level is levels[-1] else c.scratch(1, level.room).at(0, mine)
        with c.step():
            for slot in c.loop(level.radix - 1):
                behind, ahead = ((level.digit + way * (slot + 1)) % level.radix for way in (-1, 1))
                c.receive(inbox.at(slot, mine), level.peer(behind))
                c.send(level.cut(held, ahead), level.peer(ahead), switched=level.switched)
            c.add(mine, inbox.every(mine), out=total)
        held = total


def scatter_down(c: Collective, levels: Sequence[RadixLevel], out: Parts) -> None:
    held = c.input
    for level in levels:
        mine, above = level.cut(held, level.digit), level.stride * level.radix
        landing = out if level is levels[-1] else c.scratch(1, level.room).at(0, mine)
        sender = c.root // level.stride % level.radix
        with c.when(c.rank // above == c.root // above), c.step():
            c.receive(landing, level.peer(sender))
            for digit in c.loop(level.radix * (level.digit == sender)):
                c.send(level.cut(held, digit), level.peer(digit))
        held = landing


def gather_up(c: Collective, levels: Sequence[RadixLevel], source: Parts | None = None) -> None:
    """Without a `source`, a member's own parts are already in the output."""
    for depth in reversed(range(len(levels))):
        level, whole = levels[depth], own_parts(levels[:depth], c.output)
        mine = level.cut(whole, level.digit)
        with c.step():
            for slot in c.loop(level.radix - 1):
                behind, ahead = ((level.digit + way * (slot + 1)) % level.radix for way in (-1, 1))
                c.receive(level.cut(whole, behind), level.peer(behind))
                c.send(source or mine, level.peer(ahead), switched=level.switched)
            if source:
                c.copy(source, mine)
        source = None


def all_reduce(c: Collective, radices: Sequence[int], held: Parts) -> None:
    levels = levels_of(c, radices)
    reduce_down(c, levels, held, own_parts(levels, c.output))
    gather_up(c, levels)


def estimate_s(
    topology: Topology, meaning: Meaning, part_bytes: int, radices: Sequence[int]
) -> float:
    total_s, stride, legs_s = 0.0, 1, []
    for radix in radices:
        size_bytes = part_bytes * topology.size / (stride * radix)
        distances = range(stride, stride * radix, stride)
        moving_s = topology.exchange_s(distances, size_bytes)
        total_s += (
            moving_s * (1 + meaning.flat) + topology.sum_s(size_bytes, radix) * meaning.reduces
        )
        legs_s.append(topology.leg_s([distances[0], distances[-1]]))
        stride *= radix
    # The first step's addresses, and the last step's acknowledgements.
    return total_s + legs_s[0] + legs_s[0 if meaning.flat else -1]
