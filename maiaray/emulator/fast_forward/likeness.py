"""Which chips are sure to issue the same instructions, but for their peers."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from maiaray.emulator.chip.engines import Chip
from maiaray.emulator.chip.executable import Executable
from maiaray.emulator.fast_forward.outline import Outline
from maiaray.emulator.isa.expr import Expr, Int, evaluate, variable, variables
from maiaray.emulator.isa.levels import RANK_REGISTER

Peers = dict[tuple[int, int], int]
"""By an instruction and its peer on one chip, its peer on another."""

_MOST_CASES = 1 << 12


def alike_chips(
    ranks: Sequence[int],
    chips: Mapping[int, Chip],
    executables: Mapping[int, Executable],
    outlines: Mapping[int, Outline],
) -> list[list[int]]:
    """The sets of two or more among `ranks`, each in their order. Their tables are loaded."""
    by_inputs: dict[object, list[int]] = defaultdict(list)
    for rank in ranks:
        executable, memory = executables[rank], chips[rank].datapath.memory
        tables = [each for each in executable.program.buffers if each.control]
        if chips[rank].slowdown is None and _is_worth_sharing(executable, outlines[rank]):
            contents = tuple(memory.content(each.name).tobytes() for each in tables)
            by_inputs[executable, contents].append(rank)
    found: list[list[int]] = []
    for own in (each for each in by_inputs.values() if len(each) > 1):
        by_work: dict[object, list[int]] = defaultdict(list)
        # Equal expressions are one object, for as long as it is kept.
        works = {rank: _at_rank(outlines[rank].by_rank, rank) for rank in own}
        for rank, work in works.items():
            by_work[tuple((id(n),) if isinstance(n, Expr) else n for n in work)].append(rank)
        found += [each for each in by_work.values() if len(each) > 1]
    return found


def peers_of(outline: Outline, leader: int, follower: int) -> Peers | None:
    """None if the leader's peer does not settle the follower's."""
    found: Peers = {}
    for number, peer in outline.peers.items():
        free = [each for each in variables(peer) if each.register != RANK_REGISTER]
        if math.prod(each.high - each.low + 1 for each in free) > _MOST_CASES:
            return None
        cases = np.meshgrid(*(np.arange(each.low, each.high + 1) for each in free))
        registers = {each.register: own.ravel() for each, own in zip(free, cases, strict=True)}
        ours, theirs = (
            np.ravel(evaluate(peer, registers | {RANK_REGISTER: rank}, np.minimum, np.maximum))
            for rank in (leader, follower)
        )
        for own, other in zip(ours.tolist(), theirs.tolist(), strict=True):
            if found.setdefault((number, own), other) != other:
                return None
    return found


def _is_worth_sharing(executable: Executable, outline: Outline) -> bool:
    """Not if it is mostly messages, or writes what it loads."""
    return not executable.binding and bool(executable.places) and not outline.only_moves


def _at_rank(values: Sequence[Expr], rank: int) -> Sequence[Int]:
    registers = {each.register: variable(*each) for each in variables(tuple(values))}
    try:
        return [evaluate(value, registers | {RANK_REGISTER: rank}) for value in values]
    except ArithmeticError:
        return [-1] * len(values) + [rank]
