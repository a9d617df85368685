"""The timeline's data, in a fixed number of cells. The page merges them to suit its zoom."""

import base64
import zlib

import numpy as np
import pyarrow as pa

from maiaray.analysis.columns import coded, integers
from maiaray.analysis.critical_path import CAUSES, CriticalPath
from maiaray.analysis.report.activity import Activity, identities
from maiaray.analysis.report.plots import CAUSE_COLOURS, literal, shorten
from maiaray.analysis.report.sections import Json, Section
from maiaray.analysis.trace_reader import TraceReader
from maiaray.systems.units import PS_PER_S, format_time

_MOST_CELLS = 4_000_000
"""A byte each, for the operations and again for the engines."""
_MOST_BINS = 16_384
_OPENED_CHIPS = 8
_MOST_LABELS = 254


def timeline_section(trace: TraceReader, path: CriticalPath) -> tuple[Section, Activity | None]:
    operations = trace.table("operations", ("chip", "operation", "start_ps", "end_ps"))
    chips = sorted(trace.description["chips"])
    opened = list(dict.fromkeys([*path.time_by("chip"), *chips]))[:_OPENED_CHIPS]
    system, total_ps = trace.system, path.total_ps
    engines = system.chip.tiles * (system.tile.dma_engines + 3) + 2 * system.nic.channels
    bins = min(_MOST_BINS, _MOST_CELLS // max(len(chips), path.exact * len(opened) * engines) or 1)
    times_ps = ((np.arange(bins) + 0.5) * (total_ps / bins)).astype(np.int64)
    places = np.searchsorted(integers(path.segments["end_ps"]), times_ps, "right")
    sampled = path.segments.take(np.minimum(places, path.segments.num_rows - 1))
    labels, cells = _operations_at(operations, chips, times_ps)
    data: Json = {
        "bins": bins,
        "time_s": total_ps / PS_PER_S,
        "chips": chips,
        "labels": [literal(shorten(each, 80)) for each in labels],
        "operations": _packed(cells),
        "causes": list(CAUSE_COLOURS.items()),
        "path_causes": [CAUSES.index(each) for each in sampled["cause"].to_pylist()],
        "path_chips": integers(sampled["chip"]).tolist(),
        "lanes": [],
    }
    note = "Each chip's operations; a black line marks the critical path. Drag to zoom, down to "
    note += f"{format_time(max(total_ps // bins, 1))}, and double-click to go back. "
    activity = None
    if path.exact:
        activity = Activity(trace, opened, total_ps, identities(sampled))
        data |= {
            "lanes": [(c, level, unit, literal(queue)) for c, level, unit, queue in activity.lanes],
            "busy": _packed(activity.busy_percent()),
            "path_lanes": activity.path_lanes.tolist(),
            "tiles_per_cluster": {
                chip: trace.system_of(chip).chip.tiles_per_cluster for chip in opened
            },
        }
        note += "Click a row to open its chip, then a cluster, then a tile."
        if len(opened) < len(chips):
            note += f" The {len(opened)} chips with the most of the path open."
    else:
        note += "Run with --detail instructions to open a chip's clusters, tiles and engines."
    return Section("timeline", "Timeline", note, timeline=data), activity


def _operations_at(
    table: pa.Table, chips: list[int], times_ps: np.ndarray
) -> tuple[list[str], np.ndarray]:
    """Of operations that overlap, the one that ends next. 0 is none, and labels count from 1."""
    cells = np.zeros((len(chips), len(times_ps)), np.uint8)
    if not table.num_rows:
        return [], cells
    table = table.sort_by([(key, "ascending") for key in ("chip", "end_ps", "operation")])
    codes, labels = coded(table["operation"])
    if len(labels) > _MOST_LABELS:
        codes, labels = np.minimum(codes, _MOST_LABELS), [*labels[:_MOST_LABELS], "others"]
    owners, starts_ps, ends_ps = (integers(table[key]) for key in ("chip", "start_ps", "end_ps"))
    for row, chip in enumerate(chips):
        first, end = np.searchsorted(owners, (chip, chip + 1))
        if first < end:
            at = np.minimum(first + np.searchsorted(ends_ps[first:end], times_ps), end - 1)
            cells[row] = (codes[at] + 1) * ((starts_ps[at] <= times_ps) & (times_ps <= ends_ps[at]))
    return labels, cells


def _packed(cells: np.ndarray) -> str:
    return base64.b64encode(zlib.compress(cells.tobytes(), 3)).decode()
