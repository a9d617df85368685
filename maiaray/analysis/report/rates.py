"""The roofline, energy, and a collective's bandwidth."""

from collections.abc import Callable, Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from maiaray.analysis.report.plots import PALETTE, axis, bars, figure, lines, series, shorten
from maiaray.analysis.report.sections import HtmlTable, Json, Section, number, seconds
from maiaray.analysis.trace_reader import TraceReader
from maiaray.systems import System
from maiaray.systems.units import PPM, PS_PER_S, format_bytes, format_rate

Peaks = Callable[[System], Mapping[str, int]]
"""Gives a system's FLOP a second in each format."""

_MOST_OPERATORS = 20
_TOTALLED = ("start_ps", "end_ps", "hbm_read_bytes", "hbm_written_bytes", "multiply_adds")
_ENERGY_NAMES = {"hbm": "HBM", "tile_sram": "tile SRAM", "cluster_sram": "cluster SRAM"}
_ENERGY_GROUPS = {"arithmetic": "arithmetic", "control": "the rest", "static": "the rest"}


def roofline_sections(trace: TraceReader, peaks: Peaks) -> Iterator[Section]:
    table, figures, rates = trace.table("operations", ("chip", "operation", *_TOTALLED)), [], []
    pools: dict[int, list[int]] = {}
    for chip in sorted(pc.unique(table["chip"]).to_pylist()):
        pools.setdefault(id(trace.system_of(chip)), []).append(chip)
    for chips in pools.values():
        system = trace.system_of(chips[0])
        bytes_per_s = system.hbm.bandwidth_bytes_per_s * system.clock.memory_ppm / PPM
        title = "On one chip" + f" of chip {chips[0]}'s pool" * (len(pools) > 1)
        own = table.filter(pc.field("chip").isin(chips))
        if drawn := _roofline(title, own, bytes_per_s, peaks(system)):
            figures.append(drawn)
            rates.append(format_rate(bytes_per_s))
    if figures:
        note = (
            f"Operators that multiply and touch HBM, under its {' or '.join(rates)} and each "
            "format's peak. An operator's time counts from its first load, so overlap lowers its "
            "point."
        )
        yield Section("roofline", "Roofline", note, figures)


def _roofline(
    title: str, table: pa.Table, bytes_per_s: float, peaks_flops_per_s: Mapping[str, int]
) -> Json | None:
    # As floats, since a pod's sums outgrow 64 bits.
    start, end, read, written, work = (table[n].cast(pa.float64(), safe=False) for n in _TOTALLED)
    counts = {"ps": pc.subtract(end, start), "bytes": pc.add(read, written), "work": work}
    groups = pa.table({"operation": table["operation"]} | counts).group_by("operation")
    sums = groups.aggregate([(name, "sum") for name in counts])
    sums = sums.sort_by([("work_sum", "descending"), ("operation", "ascending")])
    points = [
        (row["operation"], flops / row["bytes_sum"], flops * PS_PER_S / row["ps_sum"])
        for row in sums.slice(0, _MOST_OPERATORS).to_pylist()
        if (flops := 2 * row["work_sum"]) and row["bytes_sum"] and row["ps_sum"]
    ]
    if not points:
        return None
    roofs: dict[int, list[str]] = {}
    for name, peak in peaks_flops_per_s.items():
        if peak:
            roofs.setdefault(peak, []).append(name.upper())
    intensities = [*(x for _, x, _ in points), *(peak / bytes_per_s for peak in roofs)]
    least, most = min(intensities) / 4, max(intensities) * 8
    data = [
        series(
            shorten(label),
            [x],
            [y],
            [lines(label, f"{number(x)} FLOP a byte", f"{number(y / 1e12)} TFLOP/s")],
            mode="markers",
            marker={"size": 11, "opacity": 0.85},
        )
        for label, x, y in points
    ]
    data += [
        series(
            "roof",
            [least, peak / bytes_per_s, most],
            [least * bytes_per_s, peak, peak],
            text=["", "", lines(", ".join(formats))],
            mode="lines+text",
            textposition="top left",
            line={"color": "#8c8c8c", "width": 1},
            showlegend=False,
            hoverinfo="x+y",
        )
        for peak, formats in roofs.items()
    ]
    x = axis("FLOP for each byte of HBM traffic", log=True, dtick=1)
    y = axis("", "FLOP/s", log=True, dtick=1)
    return figure(title, data, x, y, height=420)


def energy_sections(trace: TraceReader) -> Iterator[Section]:
    parts_j = trace.result.get("energy_by_part_j") or {}
    if not (total_j := sum(parts_j.values())):
        return
    groups: dict[str, dict[str, float]] = {"movement": {}, "arithmetic": {}, "the rest": {}}
    for part, energy_j in parts_j.items():
        if energy_j:
            name = _ENERGY_NAMES.get(part, part.replace("_", " "))
            groups[_ENERGY_GROUPS.get(part, "movement")][name] = energy_j
    shares = ", ".join(f"{name} {sum(own.values()) / total_j:.0%}" for name, own in groups.items())
    colours = dict(zip((name for own in groups.values() for name in own), PALETTE, strict=False))
    drawn = bars("", groups, axis("", "J"), colours | {"static": "#c9cdd3"})
    yield Section("energy", "Energy", f"{number(total_j)} J in all: {shares}.", [drawn])


def bandwidth_sections(trace: TraceReader) -> Iterator[Section]:
    if trace.command != "collective" or not (rows := trace.result.get("rows")):
        return
    cells = [
        (
            *(format_bytes(row["size_bytes"]), row["algorithm"], seconds(row["time_s"])),
            *(format_rate(row[f"{kind}_bytes_per_s"]) for kind in ("algbw", "busbw")),
        )
        for row in rows
    ]
    sizes, hovers = [row["size_bytes"] for row in rows], [lines(*each[:3]) for each in cells]
    data = [
        series(
            kind,
            sizes,
            [row[f"{kind}_bytes_per_s"] for row in rows],
            hovers,
            mode="lines+markers",
            hoverinfo="y+text+name",
        )
        for kind in ("busbw", "algbw")
    ]
    x = axis("Size", log=True, tickvals=sizes, ticktext=[each[0] for each in cells])
    figures = [figure("", data, x, axis("Bandwidth", "B/s"))] * (len(rows) > 1)
    table = HtmlTable("", ("Size", "Algorithm", "Time", "algbw", "busbw"), cells)
    note = "algbw is the size over the time. busbw scales that to what a chip's links carry."
    yield Section("bandwidth", "Bandwidth against size", note, figures, [table])
