"""Sections from the diagnosis: the critical path, its source lines, idle engines, assumptions."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import PurePath
from typing import Any

from maiaray.analysis.critical_path import CriticalPath
from maiaray.analysis.diagnosis import Diagnosis
from maiaray.analysis.report.plots import MOST_BARS, PALETTE, axis, bars
from maiaray.analysis.report.sections import HtmlTable, Json, Section
from maiaray.systems.units import PS_PER_S, format_time

_EXACT = "The chain of waits from the run's start to its end. Each picosecond has one cause."
_BY_NODES = "The chain of nodes that waited for each other. A collective counts as time on links."
_ESTIMATED = (
    "Estimated from operations and their counts. Run with --detail instructions to make it exact."
)


def path_sections(diagnosis: Diagnosis) -> Iterator[Section]:
    path = diagnosis.path
    if path is None or not (total_ps := path.total_ps):
        return
    causes = path.time_by("cause")
    by_cause = {cause: {cause: ps / PS_PER_S} for cause, ps in causes.items()}
    figures = [bars("By cause", by_cause, axis("", "s")), _split(path, "By operation", "operation")]
    figures[0]["layout"] |= {"showlegend": False, "height": figures[1]["layout"]["height"]}
    if len(path.time_by("chip")) > 1:
        figures.append(_split(path, "By chip", "chip", label="chip {}".format))
    if path.time_by("link"):
        figures.append(_split(path, "By link", "link"))
    rows = [(cause, format_time(ps), f"{ps / total_ps:.1%}") for cause, ps in causes.items()]
    table = HtmlTable("The causes in numbers", ("Cause", "Time", "Share"), rows, folded=True)
    text = _BY_NODES if path.by_nodes else _EXACT if path.exact else _ESTIMATED
    yield Section("path", "Critical path", text, figures, [table])


def source_sections(diagnosis: Diagnosis) -> Iterator[Section]:
    if diagnosis.path is None or not (times := diagnosis.path.time_by("file", "line")):
        return

    def label(file: str, line: int) -> str:
        return f"{PurePath(file).name}:{line}"

    drawn = _split(diagnosis.path, "", "file", "line", label=label)
    rows = [(f"{file}:{line}", format_time(ps)) for (file, line), ps in times.items()]
    table = HtmlTable("With whole paths", ("Line", "Time"), rows[: 4 * MOST_BARS], folded=True)
    note = "The lines whose instructions have the most of the critical path."
    yield Section("source", "Time by source line", note, [drawn], [table])


def engine_sections(diagnosis: Diagnosis) -> Iterator[Section]:
    parts = {}
    for each in diagnosis.engines:
        times = {"busy": each.busy_ps} | each.waited_ps
        parts[each.engine] = {why: ps / sum(times.values()) for why, ps in times.items()}
    if parts:
        reasons = sorted({why for each in parts.values() for why in each})
        colours = dict(zip(reasons, PALETTE[1:], strict=False))
        colours |= {"busy": "#1f2d3d", "no work left": "#e3e6ea"}
        drawn = bars("", parts, axis("Share of the time", tickformat=".0%"), colours)
        note = "For each sort of engine, the time at work, and what it waited for in the rest."
        note += " A send or receive is at work while it waits for its peer."
        yield Section("engines", "Idle engines", note, [drawn])


def assumption_sections(diagnosis: Diagnosis) -> Iterator[Section]:
    if rows := [(each.key, each.text, each.cause, each.source) for each in diagnosis.assumptions]:
        note = "Nobody has published these, and the path depends on them. Try others with --set."
        table = HtmlTable("", ("Parameter", "Value", "Bears on", "Why this value"), rows)
        yield Section("assumptions", "Assumed parameters", note, tables=[table])


def _split(path: CriticalPath, title: str, *columns: str, label: Callable[..., Any] = str) -> Json:
    parts: dict[str, Counter[str]] = {}
    for (*key, cause), time_ps in path.time_by(*columns, "cause").items():
        parts.setdefault(label(*key), Counter())[cause] += time_ps
    ordered = sorted(parts.items(), key=lambda each: -each[1].total())
    times_s = {name: {why: ps / PS_PER_S for why, ps in own.items()} for name, own in ordered}
    return bars(title, times_s, axis("", "s"))
