"""Which steps served a request, and which launches ran a step."""

import numpy as np
import pyarrow as pa

from maiaray.analysis.columns import Integers, integers
from maiaray.analysis.selection import Filters, distinct, select
from maiaray.analysis.trace_reader import TraceReader
from maiaray.errors import InputError

_MOST_PAIRS = 20_000_000
_MILESTONES = ("admitted", "first_token", "end")


def request_steps(trace: TraceReader, where: Filters) -> pa.Table:
    """Rows of steps, each with a `request`."""
    requests, steps = select(trace, "requests", None, where), _in_order(trace.table("steps"))
    if trace.settings.get("values"):
        carried = select(trace, "carried", None, {"request": requests["request"], "kind": "step"})
        owners, rows = _holding(steps, carried)
        numbers = integers(carried["request"])[owners]
    else:
        admitted, first, end = (integers(requests[f"{each}_ns"]) for each in _MILESTONES)
        prefill, decode = (integers(requests[f"{each}_replica"]) for each in ("prefill", "decode"))
        first = np.where(first < 0, end, first)
        replicas = np.where(np.tile(admitted, 2) < 0, -1, np.r_[prefill, decode])
        owners, rows = _overlapping(steps, replicas, np.r_[admitted, first], np.r_[first, end])
        numbers = np.tile(integers(requests["request"]), 2)[owners]
    pairs = distinct(pa.table({"request": numbers, "row": rows}), ["request", "row"])
    return steps.take(pairs["row"]).append_column("request", pairs["request"])


def carried_by_steps(trace: TraceReader, steps: pa.Table) -> pa.Table:
    """Those rows of steps, each with a `launch`."""
    steps, carried = _in_order(steps), select(trace, "carried", None, {"kind": "step"})
    owners, rows = _holding(steps, carried)
    return steps.take(rows).append_column("launch", carried["launch"].take(owners))


def _in_order(steps: pa.Table) -> pa.Table:
    return steps.sort_by([("replica", "ascending"), ("start_ns", "ascending")])


def _holding(steps: pa.Table, carried: pa.Table) -> tuple[Integers, Integers]:
    times_ns = integers(carried["time_ns"])
    return _overlapping(steps, integers(carried["replica"]), times_ns, times_ns + 1)


def _overlapping(
    steps: pa.Table, replicas: Integers, from_ns: Integers, to_ns: Integers
) -> tuple[Integers, Integers]:
    """Pairs of a period's index and a step's row. A replica's steps do not overlap each other."""
    theirs, starts_ns, ends_ns = (integers(steps[n]) for n in ("replica", "start_ns", "end_ns"))
    firsts, stops = np.zeros((2, len(replicas)), np.int64)
    for replica in np.unique(replicas):
        low, high = np.searchsorted(theirs, (replica, replica + 1))
        own = (replicas == replica) & (from_ns < to_ns)
        firsts[own] = low + np.searchsorted(ends_ns[low:high], from_ns[own], "right")
        stops[own] = low + np.searchsorted(starts_ns[low:high], to_ns[own])
    counts = (stops - firsts).clip(0)
    if counts.sum() > _MOST_PAIRS:
        raise InputError(
            f"This join would have {counts.sum():,} rows, and the limit is {_MOST_PAIRS:,}. "
            "Choose fewer requests with `where`."
        )
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) + (firsts - np.cumsum(counts) + counts)[owners]
