"""Where a launch's time went."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from maiaray.runtime.pod import Outcome
from maiaray.sim.clock import PS_PER_S
from maiaray.systems import System


def time_by_operation(outcomes: Sequence[Outcome], system: System) -> dict[str, float]:
    """Seconds in an average launch, largest first; they add up to its length.

    Operations overlap, so each is given the time from the end of the one before to its own end,
    on the chip that finished last.
    """
    spent: Counter[str] = Counter()
    for outcome in outcomes:
        operations = outcome.operations
        now_ps = outcome.start_ps + system.control.launch_ps
        spent["launch"] += system.control.launch_ps
        label = outcome.programs[0].labels[0]
        if len(operations["chip"]):
            chip = operations["chip"][operations["end_ps"].argmax()]
            program = outcome.programs[chip]
            own = operations["chip"] == chip
            labels = np.searchsorted(
                program.first_operations, operations["operation"][own], "right"
            )
            for end_ps, number in sorted(zip(operations["end_ps"][own], labels - 1, strict=True)):
                label = program.labels[number]
                spent[label] += int(end_ps) - now_ps
                now_ps = int(end_ps)
        spent[label] += outcome.end_ps - now_ps
    return {label: ps / len(outcomes) / PS_PER_S for label, ps in spent.most_common()}
