"""The runs of a sweep, and the trials of a tuning."""

from collections.abc import Iterator
from itertools import accumulate

from maiaray.analysis.report.plots import axis, figure, lines, literal, series
from maiaray.analysis.report.sections import HtmlTable, Json, Section, number, seconds
from maiaray.analysis.trace_reader import TraceReader

_MOST_ROWS = 2000
_LOGARITHMIC_RATIO = 8


def sweep_sections(trace: TraceReader) -> Iterator[Section]:
    if trace.command != "sweep" or not (rows := trace.result.get("rows")):
        return
    (first, *others), metric = trace.result["over"], trace.result["metric"]
    ticks = {row["values"][first]: row.get("numbers", {}).get(first) for row in rows}
    if None in ticks.values():
        ticks = {text: place for place, text in enumerate(ticks)}
    groups: dict[str, list[Json]] = {}
    for row in sorted(rows, key=lambda row: ticks[row["values"][first]]):
        name = ", ".join(f"{key}={row['values'][key]}" for key in others)
        groups.setdefault(name, []).append(row)
    data = [
        series(
            name or metric,
            [ticks[row["values"][first]] for row in own],
            [(row.get("figures") or {}).get(metric) for row in own],
            [lines(*_pairs(row["values"]), _figure(row, metric), _outcome(row)) for row in own],
            mode="lines+markers",
        )
        for name, own in groups.items()
    ]
    places = list(ticks.values())
    log = 0 < _LOGARITHMIC_RATIO * min(places) <= max(places)
    x = axis(first, log=log, tickvals=places, ticktext=[*map(literal, ticks)], rangemode="normal")
    drawn = figure("", data, x, axis(metric, "s" * _is_time(metric)), height=380)
    names = dict.fromkeys([metric, *(name for row in rows for name in row.get("figures") or ())])
    cells = [
        (
            *(row["values"][key] for key in (first, *others)),
            *(_figure(row, name) for name in names),
            _outcome(row),
        )
        for row in rows[:_MOST_ROWS]
    ]
    table = HtmlTable("", (first, *others, *names, "Limit"), cells)
    failed = sum(bool(row.get("error")) for row in rows)
    yield Section("sweep", "Sweep", f"{len(rows):,} runs; {failed:,} failed.", [drawn], [table])


def tune_sections(trace: TraceReader) -> Iterator[Section]:
    if trace.command != "tune" or not (trials := trace.result.get("trials")):
        return
    numbered = dict(enumerate(trials, 1))
    kept = {n: t for n, t in numbered.items() if not t.get("discarded") and t.get("time_s")}
    times_s = [each["time_s"] for each in kept.values()]
    hovers = [lines(*_pairs(t["arguments"]), seconds(t["time_s"])) for t in kept.values()]
    data = [
        series("trial", list(kept), times_s, hovers, mode="markers"),
        series("best so far", list(kept), list(accumulate(times_s, min)), line={"shape": "hv"}),
    ]
    x = axis("Trial", dtick=max(len(trials) // 10, 1), rangemode="normal")
    cells = [
        (
            *(str(place), ", ".join(_pairs(each["arguments"])), seconds(each.get("time_s"))),
            "" if each.get("peak_share") is None else f"{each['peak_share']:.1%}",
            f"{each['discarded']}: {each.get('reason') or ''}" if each.get("discarded") else "",
        )
        for place, each in numbered.items()
    ]
    table = HtmlTable(
        "", ("Trial", "Arguments", "Time", "Of peak", "Discarded"), cells[:_MOST_ROWS]
    )
    note = f"{len(trials):,} trials; {len(trials) - len(kept):,} discarded."
    figures = [figure("", data, x, axis("Time", "s"))] * bool(kept)
    yield Section("tune", "Trials", note, figures, [table])


def _pairs(values: Json) -> list[str]:
    return [f"{key}={value}" for key, value in values.items()]


def _is_time(name: str) -> bool:
    return name.endswith("_s") and not name.endswith("_per_s")


def _figure(row: Json, name: str) -> str:
    value = (row.get("figures") or {}).get(name)
    return seconds(value) if _is_time(name) else number(value)


def _outcome(row: Json) -> str:
    return f"failed: {row['error']}" if row.get("error") else row.get("limit") or ""
