"""Emulating one chip for all that are alike, and starting again if they turn out not to be."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from maiaray.emulator.chip.executable import Executable
from maiaray.emulator.fabric.transport import Nic
from maiaray.emulator.fast_forward.likeness import alike_chips, peers_of
from maiaray.emulator.fast_forward.outline import Outline
from maiaray.emulator.fast_forward.stand_ins import Follower, Leader

Guess = Sequence[Sequence[int]]
"""Sets of ranks. Chips of different sets are known to differ."""

MOST_CHIPS = 64
"""Among more, messages are most of the work, and seldom come alike."""


class ChipsDifferError(Exception):
    def __init__(self, guess: Guess) -> None:
        self.guess = guess


class Sharing:
    """For a partition's first launch, so that starting again loses nothing."""

    def __init__(
        self,
        guess: Guess,
        nics: Mapping[int, Nic],
        executables: Mapping[int, Executable],
        outlines: Mapping[int, Outline],
    ) -> None:
        self._leaders: list[Leader] = []
        self.leader_of: dict[int, int] = {}
        """By follower."""
        chips = {rank: nic.chip for rank, nic in nics.items()}
        for ranks in guess:
            # Nodes run in the order of their numbers.
            ordered = sorted(chips.keys() & ranks, key=lambda rank: nics[rank].number)
            for first, *others in alike_chips(ordered, chips, executables, outlines):
                followers = [
                    Follower(nics[rank], executables[rank], peers)
                    for rank in others
                    if (peers := peers_of(outlines[rank], first, rank)) is not None
                ]
                self._leaders.append(Leader(nics[first], followers))
                self.leader_of |= {each.chip: first for each in followers}

    def require_alike(self, is_level: bool) -> None:
        """If all nodes have come to one time, and so are level, nothing may be left in a log."""
        followers = [each for leader in self._leaders for each in leader.followers]
        if not any(each.surprise or (is_level and each.expected) for each in followers):
            return
        # Those that have gone the same other way may still be like each other.
        by_way: dict[object, list[int]] = defaultdict(list)
        for leader in self._leaders:
            by_way[leader.chip, None, None].append(leader.chip)
            for each in leader.followers:
                missed = (
                    each.expected[0][0] if each.expected and (is_level or each.surprise) else None
                )
                by_way[leader.chip, each.surprise, missed].append(each.chip)
        raise ChipsDifferError([each for each in by_way.values() if len(each) > 1])

    def hand_back(self) -> None:
        for leader in self._leaders:
            leader.hand_back()
