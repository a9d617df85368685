"""How full SRAM and HBM are."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.analysis.report.activity import Activity, array, find, identities, pieces
from maiaray.analysis.report.parts import Json, Section, Table, axis, figure, lines, series
from maiaray.analysis.traces import Trace
from maiaray.systems.units import PS_PER_S, format_bytes

_POINTS = 512
_LARGEST = 8
_BUFFER = ["launch", "memory", "buffer"]


def memory_sections(trace: Trace, activity: Activity | None) -> Iterator[Section]:
    system = trace.system
    capacities = {
        "tile SRAM": system.tile.sram_capacity_bytes,
        "cluster SRAM": system.cluster.sram_capacity_bytes,
        "HBM": system.hbm.capacity_bytes,
    }
    buffers = trace.table("buffers")
    sums = buffers.group_by(["memory", "chip", "launch"], use_threads=False)
    programs = sums.aggregate([("size_bytes", "sum")]).sort_by("size_bytes_sum").to_pylist()
    fullest = {each["memory"]: each for each in programs if each["memory"] in capacities}
    if not fullest:
        return
    used = {name: fullest[name]["size_bytes_sum"] for name in capacities if name in fullest}
    texts = [f"{format_bytes(used[name])} of {format_bytes(capacities[name])}" for name in used]
    shares = [used[name] / capacities[name] for name in used]
    data = series("", shares, list(used), [lines(each) for each in texts], type="bar", text=texts)
    x = axis("Share of the capacity", tickformat=".0%", range=[0, max(1, *shares)])
    figures = [figure("Allocated", [data | {"orientation": "h"}], x, {"automargin": True})]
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
    if activity and (in_use := _over_time(trace, activity, capacities)):
        figures.append(in_use)
        note += " A buffer is in use from its first access in a launch to its last."
    table = Table("The largest buffers", ("Memory", "Buffer", "Size"), rows, folded=True)
    yield Section("memory", "SRAM and HBM", note, figures, [table])


def _over_time(trace: Trace, activity: Activity, capacities: dict[str, int]) -> Json | None:
    changes: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(_POINTS + 2))
    for each in _lives(trace, activity):
        first, last = (each[key] * _POINTS // activity.bins for key in ("first_min", "last_max"))
        changes[each["memory"]][first] += each["reach_max"]
        changes[each["memory"]][last + 1] -= each["reach_max"]
    times_s = (np.arange(_POINTS) * (activity.total_ps / _POINTS / PS_PER_S)).tolist()
    data = [
        series(name, times_s, (changes[name].cumsum()[:_POINTS] / capacity).tolist())
        for name, capacity in capacities.items()
        if name in changes
    ]
    title = f"In use on chip {activity.chip}, in its first cluster and tile"
    y = axis("Share of the capacity", tickformat=".1~%")
    return figure(title, data, axis("Time", "s"), y, showlegend=True) if data else None


def _lives(trace: Trace, activity: Activity) -> list[Json]:
    """For each buffer in each launch: its first and last bin, and how far into it any reached."""
    keys, firsts, lasts = activity.spans()
    columns = ("chip", "instruction", "unit", "offset_bytes", "span_bytes", *_BUFFER)
    extremes = [("first", "min"), ("last", "max"), ("reach", "max")]
    lives = []
    for piece in pieces(trace, "operands", columns):
        table = piece.filter((array(piece, "chip") == activity.chip) & (array(piece, "unit") == 0))
        found, places = find(keys, identities(table))
        table = table.filter(found)
        own = {name: table[name] for name in _BUFFER}
        own["reach"] = pc.add(table["offset_bytes"], table["span_bytes"])
        uses = pa.table(own | {"first": firsts[places], "last": lasts[places]})
        life = uses.group_by(_BUFFER).aggregate(extremes)
        lives.append(life.rename_columns({f"{name}_{how}": name for name, how in extremes}))
    if not lives:
        return []
    rows: list[Json] = pa.concat_tables(lives).group_by(_BUFFER).aggregate(extremes).to_pylist()
    return rows
