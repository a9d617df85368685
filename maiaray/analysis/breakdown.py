"""Where a launch's time and energy went, and how busy the chips' parts were."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from maiaray.emulator.chip.usage import ENERGY_PARTS, Usage
from maiaray.emulator.fabric.link_counters import Link
from maiaray.emulator.runtime.pod import Outcome
from maiaray.emulator.sim.events import NEVER_PS
from maiaray.systems import System
from maiaray.systems.units import PS_PER_S


class OperationRoles(NamedTuple):
    """The part that a program's operations play when its time is broken down."""

    lines: Mapping[int, Sequence[int]] = {}
    """For each chip, the chips of its pipeline, which its work passes through in order."""
    waits: Collection[str] = ()
    """Communication, which counts only while nothing computes."""
    background: Collection[str] = ()
    """Operations that count only where they outlast all others, under the label `tail`."""
    tail: str = ""


def labels_of(outcome: Outcome) -> NDArray[np.object_]:
    """The label of each row of its operations."""
    chips, numbers = outcome.operations["chip"], outcome.operations["operation"]
    labels = np.empty(len(chips), object)
    for program in set(outcome.programs):
        own = np.array([each is program for each in outcome.programs])[chips]
        places = np.searchsorted(program.first_operations, numbers[own], "right") - 1
        labels[own] = np.array(program.labels, object)[places]
    return labels


def time_by_operation(
    outcomes: Sequence[Outcome],
    system: System,
    roles: OperationRoles = OperationRoles(),  # noqa: B008
) -> dict[str, float]:
    """Seconds in an average launch, largest first; they add up to its length.

    Operations overlap, so each is given the time from the end of the one before to its own end,
    on the chip that finished last.
    """
    spent: Counter[str] = Counter()
    for outcome in outcomes:
        operations, labels = outcome.operations, labels_of(outcome)
        now_ps = outcome.start_ps + system.control.launch_ps
        spent["launch"] += system.control.launch_ps
        label = outcome.programs[0].labels[0]
        rows = np.flatnonzero(~np.isin(labels, list(roles.background)))
        if len(rows):
            chip = operations["chip"][rows[operations["end_ps"][rows].argmax()]]
            rows = rows[np.isin(operations["chip"][rows], roles.lines.get(chip, [chip]))]
            rows = rows[np.argsort(operations["end_ps"][rows], kind="stable")]
            waits = np.isin(labels[rows], list(roles.waits))
            began = operations["computing_ps"][rows]
            resumes_ps = np.minimum.accumulate(
                np.where(waits | (began == 0), NEVER_PS, began)[::-1]
            )[::-1]
            ends_ps = np.minimum(operations["end_ps"][rows], np.where(waits, resumes_ps, NEVER_PS))
            for label, end_ps in zip(labels[rows], ends_ps.tolist(), strict=True):
                spent[label] += max(end_ps - now_ps, 0)
                now_ps = max(end_ps, now_ps)
            if labels[operations["end_ps"].argmax()] in roles.background:
                label = roles.tail
        spent[label] += outcome.end_ps - now_ps
    return {label: ps / len(outcomes) / PS_PER_S for label, ps in spent.most_common()}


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
