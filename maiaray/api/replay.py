"""Replays a workload from another tool: a Chakra trace, an htsim matrix or a CSV of flows."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Unpack

import numpy as np

from maiaray.api.options.commands import ReplayOptions
from maiaray.api.options.shared import File
from maiaray.api.session.hosts import emulating
from maiaray.api.session.session import LaunchResult, Session
from maiaray.api.setup import network
from maiaray.api.setup.network import time_percentiles_s
from maiaray.collectives.algorithms import ALGORITHMS
from maiaray.emulator.runtime.replay_graph import GraphNode, Kind
from maiaray.emulator.trace.words import Columns
from maiaray.errors import InputError, quote
from maiaray.inputs.user_code import find_shipped
from maiaray.replays.graph_builder import chips_of, graph_of
from maiaray.replays.reader import read_workload
from maiaray.systems.units import PS_PER_S


@dataclass(frozen=True, kw_only=True)
class Replay(LaunchResult):
    format: str
    ranks: int
    nodes: dict[str, int]
    """How many there were of each kind."""
    data_packets: int
    flow_time_s: dict[str, float] | None
    """From a send's start to its last acknowledgement. None if there was no send."""
    collective_time_s: dict[str, float] | None
    """From start to end on each member, with its wait for the others."""
    exposed_communication_s: float
    """On the rank that ended last, the time in which it only sent, received or waited for that."""


@emulating("replay")
def replay(workload: File, **options: Unpack[ReplayOptions]) -> Replay:
    """Each node starts once those that it depends on have ended. Rank r is the r-th of `chips`."""
    session = Session("replay", options)
    system = network.system_without_launch(options)
    chips, algorithm = options["chips"], options["algorithm"]
    if algorithm not in (names := ("auto", *ALGORITHMS)):
        raise InputError(f"--algorithm takes {', '.join(names)}; not {quote(str(algorithm))}.")
    chosen = () if chips is None else network.choose_chips(chips, system)
    read = read_workload(find_shipped(workload), options["compute"] == "emulated")
    places = chips_of(read, system, chosen)
    numbers = list(places.values())
    graph = graph_of(read, system, places, numbers, algorithm)
    settings = {"workload": os.fspath(workload)}
    with session.open(system, numbers, False, settings, graph=graph) as running:
        running.launch([], {})
    assert running.recorder is not None
    words, nodes = running.recorder.played(0)
    kinds, times_ps = np.array([each.kind for each in nodes]), words["end_ps"] - words["start_ps"]
    flows_ps, collectives_ps = (times_ps[kinds == each] for each in (Kind.SEND, Kind.COLLECTIVE))
    return session.conclude(
        Replay,
        format=read.format,
        ranks=len(numbers),
        nodes={k.name.lower(): n for k, n in sorted(Counter(each.kind for each in nodes).items())},
        data_packets=running.data_packets,
        flow_time_s=time_percentiles_s(flows_ps) if len(flows_ps) else None,
        collective_time_s=time_percentiles_s(collectives_ps) if len(collectives_ps) else None,
        exposed_communication_s=_exposed_ps(words, nodes) / PS_PER_S,
    )


def _exposed_ps(words: Columns, nodes: Sequence[GraphNode]) -> int:
    own = np.flatnonzero(words["rank"] == words["rank"][words["end_ps"].argmax()]).tolist()
    works = [row for row in own if nodes[row].kind < Kind.COLLECTIVE]
    return _covered_ps(words, own) - _covered_ps(words, works)


def _covered_ps(words: Columns, rows: Sequence[int]) -> int:
    covered_ps = reached_ps = 0
    for start_ps, end_ps in sorted((words["start_ps"][n], words["end_ps"][n]) for n in rows):
        covered_ps += max(end_ps - max(start_ps, reached_ps), 0)
        reached_ps = max(reached_ps, end_ps)
    return int(covered_ps)
