"""Which experts lie on which chips."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, chain, groupby, pairwise


@dataclass(frozen=True)
class ExpertPlacement:
    """As in vLLM, a checkpoint's experts are logical, and those on the chips physical.

    The physical ones are numbered through the table, and the chips route by those numbers.
    """

    table: tuple[tuple[int, ...], ...]
    """The logical experts of each of the `ep` ranks."""

    @classmethod
    def even(cls, experts: int, ep: int) -> "ExpertPlacement":
        edges = [rank * experts // ep for rank in range(ep + 1)]
        return cls(tuple(tuple(range(*each)) for each in pairwise(edges)))

    @cached_property
    def logical(self) -> list[int]:
        """Of each physical expert."""
        return list(chain(*self.table))

    @cached_property
    def edges(self) -> list[int]:
        """Each rank's first physical expert, and then the end of the last one's."""
        return [0, *accumulate(map(len, self.table))]

    @cached_property
    def runs(self) -> list[range]:
        """`logical`, as the fewest runs of consecutive experts."""
        steps = groupby(enumerate(self.logical), lambda pair: pair[1] - pair[0])
        runs = [[expert for _, expert in run] for _, run in steps]
        return [range(each[0], each[-1] + 1) for each in runs]
