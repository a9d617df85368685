"""The links that carried anything. Nodes are merged until few enough are left to read."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa

from maiaray.analysis.columns import coded
from maiaray.analysis.report.plots import figure, lines, series
from maiaray.analysis.report.sections import HtmlTable, Json, Section
from maiaray.analysis.trace_reader import TraceReader
from maiaray.systems.units import format_bytes
from maiaray.systems.wiring import Wiring

_MOST_CHIPS, _MOST_TRAYS, _MOST_SWITCHES, _MOST_LABELS, _MOST_ROWS = 32, 48, 16, 32, 10
_SHADES = ("#c6d4e1", "#9fb8d0", "#e9c46a", "#f4a261", "#e76f51", "#c1272d", "#7a0c1e")
_COUNTS = ("sent_bytes", "lost_packets", "drops", "pauses")


class _Node(NamedTuple):
    tier: int
    """0 for chips, then 1 and 2 for switches."""
    order: tuple[int, ...]
    name: str


def topology_sections(trace: TraceReader) -> Iterator[Section]:
    links = trace.table("links", ("link", "from_node", "to_node", "utilisation", *_COUNTS))
    ends = [coded(links[column]) for column in ("from_node", "to_node")]
    merged = _merge({name for _, names in ends for name in names}, Wiring(trace.system))
    nodes = sorted(set(merged.values()))
    index = {node: place for place, node in enumerate(nodes)}
    a, b = (pa.array([index[merged[name]] for name in names]).take(codes) for codes, names in ends)
    pairs = pa.table({"a": a, "b": b, "load": links["utilisation"]}).group_by(["a", "b"])
    loads: dict[tuple[_Node, _Node], float] = {}
    for row in pairs.aggregate([("load", "max")]).to_pylist():
        pair = nodes[min(row["a"], row["b"])], nodes[max(row["a"], row["b"])]
        loads[pair] = max(loads.get(pair, 0), row["load_max"])
    busiest = links.sort_by([("utilisation", "descending"), ("link", "ascending")])
    rows = [
        (
            *(row["link"], f"{row['utilisation']:.1%}", format_bytes(row["sent_bytes"])),
            *(f"{row[name]:,}" for name in _COUNTS[1:]),
        )
        for row in busiest.slice(0, _MOST_ROWS).to_pylist()
    ]
    columns = ("Link", "Load", "Sent", "Lost packets", "Drops", "Pauses")
    note = (
        "Load is the share of the run for which a link sent. A line has the colour of the busiest "
        "link that it stands for, and a tray or rack that of the busiest within its trays."
    )
    table = HtmlTable("The busiest links", columns, rows, folded=True)
    yield Section("topology", "Topology", note, [_picture(nodes, loads)], [table])


def _merge(names: set[str], wiring: Wiring) -> dict[str, _Node]:
    chips = [int(name) for name in names if name.isdecimal()]
    trays = {chip // wiring.tray_chips for chip in chips}
    crowded = {
        kind: sum(name.startswith(kind) for name in names) > _MOST_SWITCHES
        for kind in ("rack", "spine")
    }

    def node(name: str) -> _Node:
        numbers = tuple(map(int, re.findall(r"\d+", name)))
        if name.isdecimal():
            tray, rack = numbers[0] // wiring.tray_chips, numbers[0] // wiring.rack_chips
            if len(chips) <= _MOST_CHIPS:
                return _Node(0, (tray, numbers[0]), f"chip {name}")
            if len(trays) <= _MOST_TRAYS:
                return _Node(0, (tray,), f"tray {tray}")
            return _Node(0, (rack,), f"rack {rack}")
        if name.startswith("rack"):
            if crowded["rack"] or len(numbers) == 1:
                return _Node(1, numbers[:1], f"rack{numbers[0]}")
            return _Node(1, numbers, name)
        return _Node(2, (), "spines") if crowded["spine"] else _Node(2, numbers[::-1], name)

    return {name: node(name) for name in names}


def _places(nodes: list[_Node]) -> dict[_Node, tuple[float, float]]:
    """A row for each tier, in which a tray's chips stand in a circle."""
    places = {}
    for tier in range(3):
        groups: dict[tuple[int, ...], list[_Node]] = {}
        for node in nodes:
            if node.tier == tier:
                groups.setdefault(node.order if tier else node.order[:1], []).append(node)
        for column, members in enumerate(groups.values()):
            radius = 0.35 * (len(members) > 1)
            for turn, node in enumerate(members):
                angle = math.tau * (turn / len(members) + 0.34)
                across = radius * math.cos(angle) / max(len(groups), 3)
                places[node] = (
                    (column + 0.5) / len(groups) + across,
                    tier + radius * math.sin(angle),
                )
    return places


def _picture(nodes: list[_Node], loads: dict[tuple[_Node, _Node], float]) -> Json:
    places, most = _places(nodes), max(loads.values()) or 1
    between = {pair: load for pair, load in sorted(loads.items()) if pair[0] != pair[1]}

    def shade(load: float) -> str:
        return _SHADES[min(int(load / most * len(_SHADES)), len(_SHADES) - 1)]

    data = []
    for colour in _SHADES:
        own = [pair for pair, load in between.items() if shade(load) == colour]
        xs, ys = ([v for a, b in own for v in (places[a][i], places[b][i], None)] for i in (0, 1))
        data.append(series("", xs, ys, line={"color": colour, "width": 2}, hoverinfo="skip"))
    # Off the middle, where the diagonals of a tray cross.
    x, y = ([0.6 * places[a][i] + 0.4 * places[b][i] for a, b in between] for i in (0, 1))
    steps = len(_SHADES)
    marker = {
        "color": list(between.values()),
        "colorscale": [((i + j) / steps, c) for i, c in enumerate(_SHADES) for j in (0, 1)],
        "colorbar": {"title": {"text": "Load"}, "tickformat": ".1~%", "thickness": 12},
    } | {"cmin": 0, "cmax": most, "size": 4}
    hovers = [lines(f"{a.name} and {b.name}", f"{load:.1%}") for (a, b), load in between.items()]
    data.append(series("links", x, y, hovers, mode="markers", marker=marker))
    for tier in sorted({node.tier for node in nodes}):
        row = [node for node in nodes if node.tier == tier]
        inner = [loads.get((node, node)) for node in row]
        hovers = [
            lines(node.name, *([] if load is None else [f"{load:.1%} within"]))
            for node, load in zip(row, inner, strict=True)
        ]
        marker = {
            "color": ["#ffffff" if load is None else shade(load) for load in inner],
            "symbol": "diamond" if tier else "square",
            "size": 14 if len(row) <= _MOST_TRAYS else 6,
            "line": {"color": "#1f2d3d", "width": 1},
        }
        every = math.ceil(len(row) / (_MOST_LABELS if len(row[0].order) > 1 else _MOST_SWITCHES))
        text = [lines(node.name) * (place % every == 0) for place, node in enumerate(row)]
        x, y = ([places[node][i] for node in row] for i in (0, 1))
        style = {"textposition": "top center" if tier else "bottom center", "marker": marker}
        data.append(series("nodes", x, y, hovers, mode="markers+text", text=text, **style))
    tiers = {"tickvals": [0, 1, 2], "ticktext": ["Trays", "Tier-0 switches", "Tier-1 switches"]}
    tiers_axis = tiers | {"showgrid": False, "zeroline": False, "automargin": True}
    hidden_axis = {"visible": False, "range": [-0.04, 1.04]}
    return figure("", data, hidden_axis, tiers_axis, showlegend=False, height=400)
