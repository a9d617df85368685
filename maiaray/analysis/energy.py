"""What a run did with the chips: the energy that it took, and how busy their parts were."""

from collections.abc import Sequence

from maiaray.emulator.chip.usage import ENERGY_PARTS, Usage
from maiaray.emulator.fabric.link_counters import Link
from maiaray.systems import System


def energy_by_part(
    usages: Sequence[Usage], kinds: Sequence[System], time_s: float
) -> dict[str, float]:
    """Joules, summed over the chips."""
    parts = {part: sum(each.energy_j.get(part, 0.0) for each in usages) for part in ENERGY_PARTS}
    return parts | {"static": sum(each.power.static_watts for each in kinds) * time_s}


def utilisation(usages: Sequence[Usage], link: Link | None, time_s: float) -> dict[str, float]:
    """The share of the run for which each sort of part's busiest member worked, highest first."""
    kinds = sorted({kind for each in usages for kind in each.busy_s})
    shares = {kind: max(each.busy_s.get(kind, 0.0) for each in usages) / time_s for kind in kinds}
    if link is not None:
        shares["link"] = link.utilisation
    return dict(sorted(shares.items(), key=lambda item: -item[1]))
