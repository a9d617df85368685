"""One workload at many values of its parameters."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, Unpack

import pyarrow as pa

from maiaray.analysis.diagnosis import diagnose
from maiaray.analysis.figure_format import figures_of, format_figure
from maiaray.analysis.trace_reader import TraceReader
from maiaray.api.files.workload import SUFFIXES
from maiaray.api.options.commands import Over, SweepOptions
from maiaray.api.options.conversions import listed, literal, make_reusable
from maiaray.api.options.registry import COMMANDS, shows_options
from maiaray.api.options.shared import File
from maiaray.api.report import report
from maiaray.api.run import run
from maiaray.api.session.progress import progress_bar
from maiaray.api.session.session import RunResult, Session, digest_of
from maiaray.errors import InputError, ProgramError, quote
from maiaray.inputs.user_code import find_file
from maiaray.studies.axes import axes_of, is_parameter, number_of
from maiaray.systems import load_system
from maiaray.systems.keys import suggest

_MOST_POINTS = 10_000
_METRICS = ("best.rate", "latency_s.p90", "time_s")
_NOTHING = ("", "none")


@dataclass(frozen=True, kw_only=True)
class SweepRow:
    values: dict[str, str]
    numbers: dict[str, float | None]
    figures: dict[str, float]
    limit: str | None
    """The kind of its run's finding."""
    error: str | None
    run_dir: str | None


@dataclass(frozen=True, kw_only=True)
class Sweep(RunResult):
    finding: str
    over: tuple[str, ...]
    metric: str
    rows: tuple[SweepRow, ...]


@shows_options("sweep")
def sweep(
    workload: File,
    over: Over,
    arguments: Mapping[str, object] | None = None,
    **options: Unpack[SweepOptions],
) -> Sweep:
    """Run a workload file or a kernel at each combination of the values in `over`."""
    axes, given = axes_of(over), dict[str, Any](options)
    out, progress = given.pop("out", None), given.pop("progress", False)
    metric = given.pop("metric", None)
    make_reusable(given)
    if not axes or math.prod(map(len, axes.values())) > _MOST_POINTS:
        raise InputError(f"A sweep takes --over KEY=A,B,C, for 1 to {_MOST_POINTS:,} runs in all.")
    find_file(Path(workload))
    parameters = list(filter(is_parameter, axes))
    system = load_system(
        given.get("system") or "maia200", given.get("overrides", ()), given.get("profile")
    )
    seed = COMMANDS["sweep"].options["seed"].checked("seed", given.get("seed", 0))
    session = Session("sweep", {"actors": "none", "out": out, "detail": "summary", "seed": seed})
    settings = {"workload": workload, "over": axes, "arguments": arguments, "metric": metric}
    points = [dict(zip(axes, values, strict=True)) for values in product(*axes.values())]
    rows: list[SweepRow] = []
    with (
        session.record(system, (), False, settings),
        progress_bar("Sweeping", len(points), progress) as advance,
    ):
        folder = session.trace.folder

        def save() -> None:
            session.trace.write_whole("sweep", _table(rows, list(axes)))

        try:
            for number, point in enumerate(points):
                own = given | {"out": folder / f"point-{number}"}
                rows.append(_run_at(workload, dict(arguments or {}), own, point, parameters))
                metric = _metric(metric, rows[-1])
                session.trace.now_and_then(save)
                advance()
        finally:
            save()
        if not any(each.figures for each in rows):
            raise InputError(f"No run of the sweep finished. The first: {rows[0].error}")
    result = session.finish(
        Sweep,
        time_s=sum(each.figures.get("time_s", 0) for each in rows),
        digest=digest_of([(each.values, each.figures) for each in rows]),
        finding=_finding(rows, metric or "time_s"),
        over=tuple(axes),
        metric=metric or "time_s",
        rows=tuple(rows),
    )
    report(result.run_dir)
    return result


def _run_at(
    workload: File,
    arguments: dict[str, object],
    options: dict[str, Any],
    point: Mapping[str, object],
    parameters: Sequence[str],
) -> SweepRow:
    is_kernel = not str(workload).lower().endswith(SUFFIXES)
    for key, value in point.items():
        if key in parameters:
            options["overrides"] = [*listed(options.get("overrides", ())), f"{key}={value}"]
        elif key == "fault":
            faults = [str(value)] * (str(value).lower() not in _NOTHING)
            options["faults"] = [*listed(options.get("faults", ())), *faults]
        elif key in ("system", "profile"):
            options[key] = value
        else:
            arguments[key] = literal(value) if is_kernel and isinstance(value, str) else value
    values = {key: str(each) for key, each in point.items()}
    numbers = {key: number_of(key, each) for key, each in point.items()}
    row = partial(SweepRow, values=values, numbers=numbers)
    try:
        result = run(workload, arguments, **options)
        if findings := getattr(result, "findings", ()):
            raise ProgramError(str(findings[0]))
        if not isinstance(result, RunResult):
            raise InputError("This workload's command emulates nothing.")
    except (InputError, ProgramError) as error:
        return row(figures={}, limit=None, error=str(error), run_dir=None)
    limit = diagnose(TraceReader(result.run_dir)).verdict.kind
    figures = figures_of(result.to_json())
    return row(figures=figures, limit=limit, error=None, run_dir=result.run_dir)


def _metric(chosen: str | None, row: SweepRow) -> str | None:
    if chosen is None or not row.figures:
        return chosen or next((each for each in _METRICS if each in row.figures), None)
    if chosen not in row.figures and chosen not in _METRICS:
        hint = suggest(chosen, row.figures) or f"There are {', '.join(row.figures)}."
        raise InputError(f"--metric: the result has no figure {quote(chosen)}. {hint}")
    return chosen


def _table(rows: Sequence[SweepRow], keys: Sequence[str]) -> pa.Table:
    columns: dict[str, Any] = {}
    for key in keys:
        columns[key] = pa.array([each.values[key] for each in rows], pa.string())
        columns[f"{key} as a number"] = pa.array([each.numbers[key] for each in rows], pa.float64())
    for name in ("limit", "error", "run_dir"):
        columns.setdefault(name, pa.array([getattr(each, name) for each in rows], pa.string()))
    for name in dict.fromkeys(name for each in rows for name in each.figures):
        figures = [None if (f := each.figures.get(name)) is None else float(f) for each in rows]
        columns.setdefault(name, pa.array(figures, pa.float64()))
    return pa.table(columns)


def _finding(rows: Sequence[SweepRow], metric: str) -> str:
    known = [each for each in rows if metric in each.figures]
    if not known:
        return f"No run has a {metric}."
    low, high = (pick(known, key=lambda each: each.figures[metric]) for pick in (min, max))

    def at(row: SweepRow) -> str:
        where = ", ".join(f"{key}={value}" for key, value in row.values.items())
        limit = f" (limit: {row.limit})" * (row.limit not in ("serve", "plan"))
        return f"{format_figure(metric, row.figures[metric])} at {where}{limit}"

    if low.figures[metric] == high.figures[metric]:
        value = format_figure(metric, low.figures[metric])
        return f"Nothing that was swept changes {metric}: it stays {value}."
    return f"{metric} goes from {at(high)} down to {at(low)}."
