"""Two runs side by side."""

import os
from dataclasses import asdict, dataclass
from typing import Any

from maiaray.analysis import differences as found
from maiaray.analysis.diagnosis import Diagnosis, diagnose
from maiaray.analysis.differences import Difference, Move
from maiaray.analysis.traces import Trace
from maiaray.sim.clock import PS_PER_S


@dataclass(frozen=True, kw_only=True)
class Comparison:
    finding: str
    where: str | None
    """A cause, or a kind of finding. None if the times are alike, or a run has no critical path."""
    time_s: tuple[float, float]
    partial: tuple[bool, bool]
    exact: bool
    settings: tuple[Difference, ...]
    figures: tuple[Difference, ...]
    moved: dict[str, tuple[Move, ...]]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def compare(first: str | os.PathLike[str], second: str | os.PathLike[str]) -> Comparison:
    """Which settings differ between two runs' folders, and where the time moved."""
    traces = Trace(first), Trace(second)
    both = diagnose(traces[0]), diagnose(traces[1])
    times_s = _time_s(traces[0], both[0]), _time_s(traces[1], both[1])
    # A replay's launches are on a clock of their own.
    moved = {} if any(each.command == "serve" for each in traces) else found.moves(*both)
    finding, where = found.sentence_of(times_s, both, moved)
    partial = traces[0].partial, traces[1].partial
    finding += " A run is partial, so this covers only what it recorded." * any(partial)
    return Comparison(
        finding=finding,
        where=where,
        time_s=times_s,
        partial=partial,
        exact=bool(moved)
        and all(each.path and (each.path.exact or each.path.by_nodes) for each in both),
        settings=found.differences(*map(found.settings_of, traces)),
        figures=found.differences(*(found.figures_of(each.result) for each in traces)),
        moved=moved,
    )


def _time_s(trace: Trace, diagnosis: Diagnosis) -> float:
    recorded_s = diagnosis.path.total_ps / PS_PER_S if diagnosis.path else 0.0
    return float(trace.result.get("time_s", recorded_s))
