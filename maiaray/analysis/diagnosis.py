"""Why a run took the time that it did."""

import re
from dataclasses import dataclass
from typing import Any

from maiaray.analysis.coarse_path import coarse_path
from maiaray.analysis.critical_path import CriticalPath
from maiaray.analysis.exact_path import exact_path
from maiaray.analysis.findings import Verdict, verdict_of
from maiaray.analysis.idle import EngineTime, engine_times
from maiaray.analysis.replay_path import has_replay_path, replay_path
from maiaray.analysis.trace_reader import TraceReader
from maiaray.analysis.waits import Waits
from maiaray.errors import InputError

_KEYS_BY_CAUSE = {
    "tensor unit": r"tensor\.|clock\.(compute|sustained)",
    "vector processor": r"vector\.|clock\.(compute|sustained)",
    "HBM": r"hbm\.(bandwidth|efficiency|latency|far_)|clock\.memory",
    "on-chip network": r"noc\.|(tile|cluster|device)\.(dma_|sram_bandwidth)|clock\.network",
    "control": r"control\.|software\.(kernel_|collective_|bulk_)",
    "link": r"nic\.|fabric\.(link_|payload|header)|\w+\.cable_latency|switch\.latency",
    "congestion": r"switch\.(buffer|pause|mark)|fabric\.window|rack\.(uplinks|links_per)",
    "retransmission": r"fabric\.(timeout|reroute)",
}
_NOTABLE_SHARE = 0.01


@dataclass(frozen=True)
class Assumption:
    """A number that nobody has published, and on which a part of the critical path depends."""

    key: str
    text: str
    source: str
    cause: str


@dataclass(frozen=True)
class Diagnosis:
    verdict: Verdict
    path: CriticalPath | None
    """None if the run recorded no operations."""
    engines: tuple[EngineTime, ...]
    """Empty if it recorded no instructions."""
    assumptions: tuple[Assumption, ...]


def diagnose(trace: TraceReader) -> Diagnosis:
    try:
        path, waits = None, None
        engines: tuple[EngineTime, ...] = ()
        if trace.has_rows("instructions"):
            waits = Waits(trace)
            path, engines = exact_path(trace, waits), engine_times(trace, waits)
        elif has_replay_path(trace):
            path = replay_path(trace)
        elif trace.has_rows("operations"):
            path = coarse_path(trace)
        del waits
        return Diagnosis(verdict_of(trace, path), path, engines, _assumptions(trace, path))
    except (KeyError, IndexError, TypeError, ValueError) as error:
        raise InputError(
            f"The run in {trace.folder} is damaged: its files do not agree "
            f"({type(error).__name__}: {error})."
        ) from error


def _assumptions(trace: TraceReader, path: CriticalPath | None) -> tuple[Assumption, ...]:
    times = path.time_by("cause") if path else {}
    notable = [cause for cause, ps in times.items() if ps >= _NOTABLE_SHARE * sum(times.values())]
    parameters: list[dict[str, Any]] = trace.description["system"]["parameters"]
    return tuple(
        Assumption(each["key"], each["text"], each["source"], cause)
        for place, cause in enumerate(notable)
        for each in parameters
        if each["tag"] == "A"
        and (each.get("value") or not each["key"].startswith("software."))
        and re.match(_KEYS_BY_CAUSE[cause], each["key"])
        and not any(re.match(_KEYS_BY_CAUSE[other], each["key"]) for other in notable[:place])
    )
