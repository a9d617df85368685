"""Names the chips that faults have cut off, from the peers on which NICs gave up."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby

from maiaray.emulator.fabric.plan import FabricPlan, cable_ends
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.errors import ProgramError

_MOST_LINES, _MOST_NAMES = 8, 12


def cut_off_error(
    plan: FabricPlan, unreached: Collection[tuple[int, int]], stopped: Collection[int]
) -> ProgramError:
    """`unreached` has pairs of ranks, and `stopped` the ranks whose engines stand still."""
    peers: dict[int, set[int]] = defaultdict(set)
    for a, b in unreached:
        peers[plan.chips[a]].add(plan.chips[b])
        peers[plan.chips[b]].add(plan.chips[a])
    lasting = [fault for fault in plan.faults if fault.end_ps == NEVER_PS]
    down = {plan.chips[rank] for rank in stopped}
    down |= {fault.chip for fault in lasting if fault.down and fault.chip in peers}
    broken = {chip: _broken_links(plan, chip) for chip in peers}
    blamed: dict[int, str] = {}
    # The fewest chips that explain every silence, greedily.
    while remaining := [
        chip for chip in {*peers, *down} if chip not in blamed and (peers[chip] or chip in down)
    ]:
        chip = max(remaining, key=lambda c: (c in down, broken.get(c, 0), len(peers[c]), c))
        states = ["is down"] * (chip in down)
        if peers[chip]:
            states.append(f"cannot reach {_chips(sorted(peers[chip]))}")
        blamed[chip] = f"  chip {chip} {', and '.join(states)}"
        for peer in peers[chip]:
            peers[peer].discard(chip)
    lines = [blamed[chip] for chip in sorted(blamed)]
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more"]
    causes = [fault.text for fault in plan.faults if fault.loss]
    advice = (
        f"The faults are {', '.join(causes)}. End one with @START..END, or leave another path."
        if causes
        else "Switches drop too much: raise switch.buffer, or lower switch.pause."
    )
    if unreached and not plan.can_be_cut():
        advice = f"No link is down for good, but every try went unanswered. {advice}"
    verb = "is" if len(blamed) == 1 else "are"
    headline = f"The run cannot finish: {_chips(sorted(blamed))} {verb} cut off."
    return ProgramError("\n".join([headline, *lines, advice]), kind="cut-off")


def _broken_links(plan: FabricPlan, chip: int) -> int:
    first = chip - chip % plan.wiring.tray_chips
    neighbours = [*range(first, first + plan.wiring.tray_chips), *plan.above(chip)]
    return sum(
        any(fault.loss and fault.affects(*cable_ends(cable)) for fault in plan.faults)
        for cable in plan.cables(chip, neighbours)
    )


def _chips(numbers: Sequence[int]) -> str:
    neighbours = groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])
    runs = [[number for _, number in pairs] for _, pairs in neighbours]
    names = [
        name for run in runs for name in ([f"{run[0]} to {run[-1]}"] if run[2:] else map(str, run))
    ]
    if len(names) > _MOST_NAMES:
        names[_MOST_NAMES:] = ["others"]
    listed = " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
    return f"chip{'s' * (len(numbers) > 1)} {listed}"
