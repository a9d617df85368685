"""How full SRAM and HBM are."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow.compute as pc

from maiaray.analysis.columns import coded, integers
from maiaray.analysis.report.activity import Activity, find, identities
from maiaray.analysis.report.plots import axis, figure, lines, series
from maiaray.analysis.report.sections import HtmlTable, Json, Section
from maiaray.analysis.trace_reader import TraceReader
from maiaray.systems import System
from maiaray.systems.units import PS_PER_S, format_bytes

_POINTS = 256
_MOST_PAGES, _PAGES_IN_ALL = 256, 8192
_LARGEST = 8
_OPERANDS = (
    *("chip", "launch", "instruction", "unit", "memory", "buffer"),
    *("written", "offset_bytes", "span_bytes"),
)


def _capacities(system: System) -> dict[str, int]:
    return {
        "tile SRAM": system.tile.sram_capacity_bytes,
        "cluster SRAM": system.cluster.sram_capacity_bytes,
        "HBM": system.hbm.capacity_bytes,
    }


def memory_sections(trace: TraceReader, activity: Activity | None) -> Iterator[Section]:
    buffers = trace.table("buffers")
    sums = buffers.group_by(["memory", "chip", "launch"], use_threads=False)
    programs = [
        each | {"capacity": capacity}
        for each in sums.aggregate([("size_bytes", "sum")]).to_pylist()
        if (capacity := _capacities(trace.system_of(each["chip"])).get(each["memory"]))
    ]
    programs.sort(key=lambda each: each["size_bytes_sum"] / each["capacity"])
    if not (fullest := {each["memory"]: each for each in programs}):
        return
    capacities = {n: fullest[n]["capacity"] for n in _capacities(trace.system) if n in fullest}
    used = {name: fullest[name]["size_bytes_sum"] for name in capacities}
    texts = [f"{format_bytes(used[name])} of {format_bytes(capacities[name])}" for name in used]
    shares = [used[name] / capacities[name] for name in used]
    data = series("", shares, list(used), [lines(each) for each in texts], type="bar", text=texts)
    x = axis("Share of the capacity", tickformat=".0%", range=[0, max(1, *shares)])
    y = {"automargin": True, "ticklabelstandoff": 6}
    figures = [figure("Allocated", [data | {"orientation": "h"}], x, y)]
    rows = []
    for name in used:
        sizes: Counter[str] = Counter()
        owner = pc.field("memory") == name
        for key in ("chip", "launch"):
            owner &= pc.field(key) == fullest[name][key]
        for each in buffers.filter(owner).to_pylist():
            sizes[each["buffer"]] += each["size_bytes"]
        rows += [(name, buffer, format_bytes(size)) for buffer, size in sizes.most_common(_LARGEST)]
    note = "The buffers of the program that needs the most, in one tile, cluster and chip."
    if activity and (in_use := _over_time(trace, activity, trace.system_of(activity.chip))):
        figures.append(in_use)
        note += " Bytes are live while they are accessed, or will next be read."
    table = HtmlTable("The largest buffers", ("Memory", "Buffer", "Size"), rows, folded=True)
    yield Section("memory", "SRAM and HBM", note, figures, [table])


def _over_time(trace: TraceReader, activity: Activity, system: System) -> Json | None:
    table = trace.table("buffers").group_by(["memory", "buffer"]).aggregate([("size_bytes", "max")])
    buffers = {(row["memory"], row["buffer"]): row["size_bytes_max"] for row in table.to_pylist()}
    read, written = _accesses(trace, activity, buffers)
    live, will_be_read = read | written, np.zeros(read.shape[1:], bool)
    for point in reversed(range(_POINTS)):
        live[point] |= will_be_read
        will_be_read = (read[point] | will_be_read) & ~written[point]
    live_bytes = live.mean(axis=2) * np.array(list(buffers.values()))
    times_s = (np.arange(_POINTS) * (activity.total_ps / _POINTS / PS_PER_S)).tolist()
    data = []
    for name, capacity in _capacities(system).items():
        own = live_bytes[:, [memory == name for memory, _ in buffers]].sum(axis=1)
        if own.any():
            hovers = [lines(name, format_bytes(round(each))) for each in own]
            data.append(series(name, times_s, (own / capacity).tolist(), hovers))
    title = f"Live on chip {activity.chip}, in its first cluster and tile"
    y = axis("Share of the capacity", tickformat=".3~p")
    return figure(title, data, axis("Time", "s"), y, showlegend=True) if data else None


def _accesses(trace: TraceReader, activity: Activity, buffers: dict[Any, int]) -> np.ndarray:
    """Whether it was read, and written: by point in time, buffer, and equal part of the buffer."""
    keys, firsts, lasts = activity.spans()
    pages = max(min(_MOST_PAGES, _PAGES_IN_ALL // len(buffers)), 1)
    numbers = {key: number for number, key in enumerate(buffers)}
    page_bytes = np.maximum(list(buffers.values()), 1) / pages
    # Each access is a rectangle of time and addresses. Its corners are marked, and summed below.
    corners = np.zeros((2, _POINTS + 1, len(buffers), pages + 1), np.int32)
    for piece in trace.pieces("operands", _OPERANDS):
        table = piece.filter(
            (integers(piece["chip"]) == activity.chip) & (integers(piece["unit"]) == 0)
        )
        if not table.num_rows:
            continue
        (memories, kinds), (codes, names) = coded(table["memory"]), coded(table["buffer"])
        known = np.array([[numbers.get((kind, name), -1) for name in names] for kind in kinds])
        listed = known[memories, codes] >= 0
        found, places = find(keys, identities(table)[listed])
        rows = np.flatnonzero(listed)[found]
        buffer, written = known[memories, codes][rows], table["written"].to_numpy()[rows] * 1
        offset, span = (integers(table[name])[rows] for name in ("offset_bytes", "span_bytes"))
        low, high = (
            np.clip(each // page_bytes[buffer], 0, pages - 1).astype(np.int64)
            for each in (offset, offset + span - 1)
        )
        first, last = (
            np.minimum(each[places].astype(np.int64) * _POINTS // activity.bins, _POINTS - 1)
            for each in (firsts, lasts)
        )
        for point, rise in ((first, 1), (last + 1, -1)):
            for page, sign in ((low, rise), (high + 1, -rise)):
                cells = np.ravel_multi_index((written, point, buffer, page), corners.shape)
                np.add.at(corners.ravel(), cells, np.int32(sign))
    counts = corners.cumsum(1, np.int32).cumsum(3, np.int32)
    return counts[:, :_POINTS, :, :pages] > 0
