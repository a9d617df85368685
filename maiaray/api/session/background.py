"""What `--background` adds to a run."""

import os
from dataclasses import replace

from maiaray.emulator.runtime.messages import Setup
from maiaray.errors import InputError
from maiaray.inputs.user_code import find_shipped
from maiaray.replays.graph_builder import chips_of, graph_of
from maiaray.replays.reader import read_workload


def with_background(setup: Setup, file: str | os.PathLike[str]) -> Setup:
    """Its ranks are chips of the pod. Those that the job does not use follow the job's."""
    workload, system = read_workload(find_shipped(file)), setup.system
    places = chips_of(workload, system)
    chips = tuple(dict.fromkeys((*setup.chips, *places.values())))
    graph = graph_of(workload, system, places, chips)
    kinds = setup.kinds and (*setup.kinds, *[system] * (len(chips) - len(setup.chips)))
    for rank in graph.ranks.values() if kinds and graph.calls else ():
        if kinds[rank].chip != system.chip:
            raise InputError(
                f"{file}: a background that computes runs only on chips of {system.name}, and chip "
                f"{chips[rank]} is of {kinds[rank].name}."
            )
    return replace(setup, chips=chips, owners=(0,) * len(chips), kinds=kinds, background=graph)
