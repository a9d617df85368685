"""A run's finding, and the page that shows it."""

import os
import time
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from maiaray.analysis.atomic_files import drafted
from maiaray.analysis.critical_path import CAUSES
from maiaray.analysis.diagnosis import Assumption, diagnose
from maiaray.analysis.idle import EngineTime
from maiaray.analysis.report.page import render
from maiaray.analysis.trace_reader import TraceReader
from maiaray.api.open_run import AnyRun, files_of
from maiaray.api.system import peak_flops_per_s
from maiaray.errors import InputError

_TOP = 10


@dataclass(frozen=True, kw_only=True)
class Report:
    path: str
    """Of the HTML file."""
    finding: str
    advice: str
    kind: str
    subject: str | None
    partial: bool
    exact: bool
    """The critical path is from instructions or a replay's nodes, not estimated from operations."""
    time_ps: int
    """The critical path's length; 0 if the run recorded no operations."""
    critical_path_ps: dict[str, int]
    by_operation_ps: dict[str, int]
    by_line_ps: dict[str, int]
    by_chip_ps: dict[str, int]
    by_link_ps: dict[str, int]
    engines: tuple[EngineTime, ...]
    assumptions: tuple[Assumption, ...]
    wall_s: float

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        return data | {key: list(data[key]) for key in ("engines", "assumptions")}


def report(run: AnyRun, out: str | os.PathLike[str] | None = None) -> Report:
    """Say what limits a run, and write `out`, or report.html in its folder."""
    started_s = time.perf_counter()
    trace = files_of(run)
    target = _target(trace, out)
    diagnosis = diagnose(trace)
    try:
        page = render(trace, diagnosis, peak_flops_per_s)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(
            f"The run in {trace.folder} is damaged: its files do not agree "
            f"({type(error).__name__}: {error})."
        ) from error
    with drafted(target) as draft:
        draft.write_text(page, "utf-8", errors="replace")
    path, verdict = diagnosis.path, diagnosis.verdict

    def top(column: str) -> dict[str, int]:
        return dict(islice(path.named_times(column).items(), _TOP)) if path else {}

    causes = dict.fromkeys(CAUSES, 0) | top("cause")
    return Report(
        path=str(target),
        finding=verdict.sentence,
        advice=verdict.advice,
        kind=verdict.kind,
        subject=verdict.subject,
        partial=trace.partial,
        exact=bool(path and (path.exact or path.by_nodes)),
        time_ps=sum(causes.values()),
        critical_path_ps=causes,
        by_operation_ps=top("operation"),
        by_line_ps=top("line"),
        by_chip_ps=top("chip"),
        by_link_ps=top("link"),
        engines=diagnosis.engines,
        assumptions=diagnosis.assumptions,
        wall_s=time.perf_counter() - started_s,
    )


def _target(trace: TraceReader, out: str | os.PathLike[str] | None) -> Path:
    if out is None:
        return trace.folder / "report.html"
    target = Path(os.path.expanduser(out))  # noqa: PTH111
    # The page replaces whatever has its name, which must not be a device or the run itself.
    if os.path.exists(target) and not os.path.isfile(target):  # noqa: PTH110, PTH113
        raise InputError(f"--out takes a file's name, and {target} is not a plain file.")
    if target.name == "run.json" or target.suffix == ".arrow":
        raise InputError(
            f"--out takes a name such as report.html; {target} is that of a run's file."
        )
    return target
