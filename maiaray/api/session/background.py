"""What `--background` adds to a run."""

from dataclasses import replace

from maiaray.api.options.shared import File
from maiaray.emulator.runtime.backends import Where
from maiaray.emulator.runtime.messages import Setup
from maiaray.emulator.runtime.placement import count_actors
from maiaray.errors import InputError
from maiaray.inputs.user_code import find_shipped
from maiaray.replays.graph_builder import chips_of, graph_of
from maiaray.replays.reader import read_workload


def with_background(setup: Setup, where: Where, file: File) -> tuple[Setup, Where]:
    """Its ranks are chips of the pod. Those that the job does not use follow the job's."""
    workload, system = read_workload(find_shipped(file)), setup.system
    places = chips_of(workload, system)
    chips = tuple(dict.fromkeys((*setup.chips, *places.values())))
    graph, added = graph_of(workload, system, places, chips), len(chips) - len(setup.chips)
    kinds = setup.kinds and (*setup.kinds, *[system] * added)
    for rank in graph.ranks.values() if kinds and graph.calls else ():
        if kinds[rank].chip != system.chip:
            raise InputError(
                f"{file}: a background that computes runs only on chips of {system.name}, and chip "
                f"{chips[rank]} is of {kinds[rank].name}."
            )
    if where.actors == "auto" and where.is_unplaced:
        # The background's chips hold no values, and so need no actors of their own.
        where = replace(
            where, actors=count_actors("auto", len(setup.chips), setup.values) or "none"
        )
    setup = replace(setup, chips=chips, owners=(0,) * len(chips), kinds=kinds, background=graph)
    return setup, replace(where, chip_bytes=where.chip_bytes and [*where.chip_bytes, *[0] * added])
