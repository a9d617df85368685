"""Plotly figures, as JSON."""

import html
from collections.abc import Mapping, Sequence
from typing import Any

from maiaray.analysis.critical_path import CAUSES
from maiaray.analysis.report.sections import Json

PALETTE = (
    *("#4e79a7", "#59a14f", "#f28e2b", "#edc948", "#8c8c8c", "#b07aa1", "#e15759", "#7b3f2a"),
    *("#76b7b2", "#ff9da7", "#a0cbe8", "#8cd17d", "#ffbe7d", "#b6992d", "#499894", "#d37295"),
    *("#d4a6c8", "#2f4b7c", "#d7b5a6", "#2e6b34"),
)
CAUSE_COLOURS = dict(zip(CAUSES, PALETTE, strict=False))
MOST_BARS = 15
_LONGEST_LABEL = 44


def literal(text: object) -> str:
    """Plotly reads tags, entities and `%{...}` in any text that it draws."""
    return html.escape(str(text), quote=False).replace("%", "&#37;")


def lines(*texts: object) -> str:
    return "<br>".join(map(literal, texts))


def shorten(text: str, most: int = _LONGEST_LABEL) -> str:
    return text if len(text) <= most else f"{text[: most - 1]}…"


def axis(title: str, unit: str = "", *, log: bool = False, **more: Any) -> Json:
    """With a unit, ticks take SI prefixes."""
    own: Json = {"type": "log"} if log else {"rangemode": "tozero"}
    if unit:
        own |= {"ticksuffix": unit, "tickformat": "~s", "hoverformat": ".4~s"}
    return {"title": {"text": literal(title)}, "automargin": True, "zeroline": False} | own | more


def series(
    name: str, x: Sequence[Any], y: Sequence[Any], hovers: Sequence[str] = (), **more: Any
) -> Json:
    """`hovers` come from `lines`."""
    own = {"type": "scatter", "mode": "lines", "name": literal(name), "x": x, "y": y}
    return own | ({"hovertext": hovers, "hoverinfo": "text"} if hovers else {}) | more


def figure(title: str, data: Sequence[Json], x: Json, y: Json, **more: Any) -> Json:
    layout = {"title": {"text": literal(title)}, "xaxis": x, "yaxis": y, "height": 330}
    return {"data": data, "layout": layout | more}


def bars(
    title: str,
    parts: Mapping[str, Mapping[str, float]],
    x: Json,
    colours: Mapping[str, str] = CAUSE_COLOURS,
) -> Json:
    """A bar for each key of `parts`, from the top down, stacked from its own parts."""
    labels = list(parts)[:MOST_BARS]
    kinds = dict.fromkeys(kind for label in labels for kind in parts[label])
    data = [
        {
            "type": "bar",
            "orientation": "h",
            "name": literal(kind),
            "x": [parts[label].get(kind) for label in labels],
            "y": list(range(len(labels))),
            "hovertext": [lines(label, kind) for label in labels],
            "hoverinfo": "x+text",
            "marker": {"color": colours.get(kind)},
        }
        for kind in kinds
    ]
    y = {
        "tickvals": list(range(len(labels))),
        "ticktext": [literal(shorten(label)) for label in labels],
        "range": [max(len(labels), 3) - 0.5, -0.5],
        "automargin": True,
        "showgrid": False,
        "ticklabelstandoff": 6,
        "zeroline": False,
    }
    height = 110 + 21 * max(len(labels), len(kinds), 4)
    return figure(title, data, x, y, barmode="stack", height=height, showlegend=True)
