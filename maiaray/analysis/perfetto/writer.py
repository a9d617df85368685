"""Writes the Perfetto file, from the parts in this package."""

from pathlib import Path

from maiaray.analysis.atomic_files import drafted
from maiaray.analysis.diagnosis import diagnose
from maiaray.analysis.perfetto.chips import add_background, add_chips, period_ns
from maiaray.analysis.perfetto.events import Events
from maiaray.analysis.perfetto.scope import Scope
from maiaray.analysis.perfetto.serving import add_serving
from maiaray.analysis.trace_reader import TraceReader
from maiaray.errors import InputError


def write_perfetto(trace: TraceReader, path: Path, scope: Scope) -> Events:
    scope.refuse_early(trace)
    on_chips = trace.has_rows("operations") or trace.has_rows("instructions")
    if not (on_chips or trace.partial or trace.command == "serve"):
        raise InputError(
            f"The run in {trace.folder} has no timeline. That needs --detail ops or more, in a "
            "command other than plan. Its tables can be exported with --format parquet."
        )
    with drafted(path) as draft, draft.open("w", encoding="utf-8") as file:
        events = Events(file, scope, {"command": trace.command, "partial": trace.partial})
        if trace.command == "serve":
            add_serving(events, trace, scope)
        add_chips(events, trace, scope)
        if "background" in trace.tables:
            add_background(events, trace, scope)
        if on_chips:
            _add_critical_path(events, trace, scope)
        events.end()
    return events


def _add_critical_path(events: Events, trace: TraceReader, scope: Scope) -> None:
    if path := diagnose(trace).path:
        rows = scope.keep(path.segments, "start_ps", "end_ps")
        tracks, names = ["critical path"] * len(rows), rows["cause"].to_pylist()
        events.add_slices(
            "critical path", tracks, names, *period_ns(rows), rows.drop_columns("cause")
        )
