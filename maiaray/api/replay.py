"""Replays a workload from another tool: a Chakra trace, an htsim matrix or a CSV of flows."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from maiaray.api.common import jobs
from maiaray.api.common.hosting import PodChoice, choose_hosts, retried
from maiaray.api.common.jobs import Chips, spread_s
from maiaray.api.common.session import Background, Faults, Result, Session
from maiaray.api.common.transports import Transport
from maiaray.collectives.algorithms import ALGORITHMS
from maiaray.emulator.runtime.replay.graph import Kind, Node
from maiaray.emulator.trace.words import Columns, Detail
from maiaray.errors import InputError, quote
from maiaray.inputs.user_code import find_shipped
from maiaray.replays.reader import read_workload
from maiaray.replays.staging import chips_of, script_of
from maiaray.systems import Overrides, System
from maiaray.systems.units import PS_PER_S


@dataclass(frozen=True, kw_only=True)
class Replay(Result):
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


@retried
def replay(
    workload: str | os.PathLike[str],
    *,
    chips: Chips | None = None,
    compute: Literal["emulated", "recorded"] = "emulated",
    algorithm: str = "auto",
    system: str | os.PathLike[str] | System = "maia200",
    overrides: Overrides = (),
    profile: str | None = None,
    faults: Faults = (),
    transport: Transport = None,
    background: Background = None,
    actors: int | str = "auto",
    address: str | None = None,
    pod: PodChoice = None,
    retries: int = 0,
    out: str | os.PathLike[str] | None = None,
    detail: Detail = "ops",
    seed: int = 0,
    progress: bool = False,
) -> Replay:
    """Each node starts once those that it depends on have ended. Rank r is the r-th of `chips`."""
    where = choose_hosts(actors, address, pod, retries)
    session = Session("replay", where, out, detail, seed, faults, progress, transport, background)
    hardware = jobs.resident_system(system, overrides, profile)
    if compute not in ("emulated", "recorded"):
        raise InputError(f"--compute takes emulated or recorded, not {quote(str(compute))}.")
    if algorithm not in (names := ("auto", *ALGORITHMS)):
        raise InputError(f"--algorithm takes {', '.join(names)}; not {quote(str(algorithm))}.")
    chosen = () if chips is None else jobs.choose_chips(chips, hardware)
    read = read_workload(find_shipped(workload), compute == "emulated")
    places = chips_of(read, hardware, chosen)
    numbers = list(places.values())
    script = script_of(read, hardware, places, numbers, algorithm)
    settings = {"workload": os.fspath(workload), "compute": compute, "algorithm": algorithm}
    with session.open(hardware, numbers, False, settings, script=script) as running:
        running.launch([], {})
    assert running.playbill is not None
    words, nodes = running.playbill.played(0)
    kinds, times_ps = np.array([each.kind for each in nodes]), words["end_ps"] - words["start_ps"]
    flows_ps, collectives_ps = (times_ps[kinds == each] for each in (Kind.SEND, Kind.COLLECTIVE))
    return session.conclude(
        Replay,
        format=read.format,
        ranks=len(numbers),
        nodes={k.name.lower(): n for k, n in sorted(Counter(each.kind for each in nodes).items())},
        data_packets=running.data_packets,
        flow_time_s=spread_s(flows_ps) if len(flows_ps) else None,
        collective_time_s=spread_s(collectives_ps) if len(collectives_ps) else None,
        exposed_communication_s=_exposed_ps(words, nodes) / PS_PER_S,
    )


def _exposed_ps(words: Columns, nodes: Sequence[Node]) -> int:
    own = np.flatnonzero(words["rank"] == words["rank"][words["end_ps"].argmax()]).tolist()
    works = [row for row in own if nodes[row].kind < Kind.COLLECTIVE]
    return _covered_ps(words, own) - _covered_ps(words, works)


def _covered_ps(words: Columns, rows: Sequence[int]) -> int:
    covered_ps = reached_ps = 0
    for start_ps, end_ps in sorted((words["start_ps"][n], words["end_ps"][n]) for n in rows):
        covered_ps += max(end_ps - max(start_ps, reached_ps), 0)
        reached_ps = max(reached_ps, end_ps)
    return int(covered_ps)
