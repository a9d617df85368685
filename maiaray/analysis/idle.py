"""What each sort of engine waited for while it did no work."""

from dataclasses import dataclass

import numpy as np

from maiaray.analysis.critical_path import launch_spans
from maiaray.analysis.trace_reader import TraceReader
from maiaray.analysis.waits import BY_ISSUE, BY_QUEUE, CONTROL, ENGINES, Waits

_REASONS = (*ENGINES, "another chip", "launch", "no work left")
_OTHER_CHIP, _LAUNCH, _NO_WORK = range(len(ENGINES), len(_REASONS))
_ROWS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class EngineTime:
    """Summed over all engines of the sort, in the launches in which they had an instruction."""

    engine: str
    busy_ps: int
    waited_ps: dict[str, int]
    """By the engine whose work ended the wait, most first."""


def engine_times(trace: TraceReader, waits: Waits) -> tuple[EngineTime, ...]:
    spans = np.array(launch_spans(trace, int(waits.end_ps.max())))
    launch_ps, reasons = trace.system.control.launch_ps, _reasons(waits)
    # Python's integers, since a pod's engines together outlast 64 bits.
    sums = np.zeros((len(ENGINES), len(_REASONS) + 1), object)
    is_last = np.ones(len(reasons), bool)
    is_last[waits.previous[waits.previous >= 0]] = False
    for first in range(0, len(reasons), _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        previous, (begun_ps, ended_ps) = waits.previous[rows], spans[waits.launch[rows]].T
        free_ps = np.where(previous < 0, begun_ps + launch_ps, waits.end_ps[previous])
        started_ps, engines = np.maximum(waits.start_ps[rows], free_ps), waits.engine[rows]
        part = np.zeros(sums.shape, np.int64)
        np.add.at(part, (engines, reasons[rows]), started_ps - free_ps)
        np.add.at(part[:, -1], engines, waits.end_ps[rows] - started_ps)
        np.add.at(part[:, _LAUNCH], engines, (previous < 0) * launch_ps)
        np.add.at(part[:, _NO_WORK], engines, (ended_ps - waits.end_ps[rows]) * is_last[rows])
        sums += part.astype(object)
    return tuple(
        EngineTime(
            name,
            own[-1],
            {why: ps for ps, why in sorted(zip(own, _REASONS, strict=False), reverse=True) if ps},
        )
        for name, own in zip(ENGINES, sums.tolist(), strict=True)
        if own[-1] and name != ENGINES[CONTROL]
    )


def _reasons(waits: Waits) -> np.ndarray:
    """An instruction that only waits and signals passes on what it waited for."""
    source = np.arange(len(waits.before), dtype=np.int32)
    passing = np.flatnonzero((waits.before >= 0) & (waits.followed != BY_ISSUE))
    passing = passing[~waits.works[waits.before[passing]]]
    source[passing] = waits.before[passing]
    for _ in range(len(source).bit_length()):
        further = source[source[passing]]
        moved = further != source[passing]
        source[passing], passing = further, passing[moved]
    before, followed = waits.before[source], waits.followed[source]
    late = (followed == BY_QUEUE) & ((before < 0) | (waits.start_ps[source] > waits.end_ps[before]))
    return np.select(
        [followed == BY_ISSUE, late], [np.int8(CONTROL), np.int8(_OTHER_CHIP)], waits.engine[before]
    )
