"""What each collective takes and gives, in parts: one for each member of the group."""

from collections.abc import Callable
from typing import NamedTuple


class PartialSum(NamedTuple):
    """The sum of one part of some members' inputs."""

    part: int
    members: int
    """A bit for each."""


class Meaning(NamedTuple):
    name: str
    result: Callable[[int, int, int, int], PartialSum]
    """What a member ends with in a part, from that member, the part, the size and the root."""
    takes_own_part: bool = False
    gives_own_part: bool = False
    flat: bool = False
    """Its data is one vector, so the last parts may be short. Otherwise all are alike."""
    reduces: bool = False


ALL_REDUCE = Meaning(
    "all-reduce",
    lambda rank, part, size, root: PartialSum(part, 2**size - 1),
    flat=True,
    reduces=True,
)
REDUCE_SCATTER = Meaning(
    "reduce-scatter",
    lambda rank, part, size, root: PartialSum(rank, 2**size - 1),
    gives_own_part=True,
    reduces=True,
)
ALL_GATHER = Meaning(
    "all-gather", lambda rank, part, size, root: PartialSum(part, 1 << part), takes_own_part=True
)
ALL_TO_ALL = Meaning("all-to-all", lambda rank, part, size, root: PartialSum(rank, 1 << part))
BROADCAST = Meaning(
    "broadcast", lambda rank, part, size, root: PartialSum(part, 1 << root), flat=True
)

MEANINGS = {
    each.name: each for each in (ALL_REDUCE, ALL_GATHER, REDUCE_SCATTER, ALL_TO_ALL, BROADCAST)
}
