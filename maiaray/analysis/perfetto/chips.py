"""A process for each chip: its operations, engines, messages and counters."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from maiaray.analysis.columns import Integers, integers
from maiaray.analysis.joins import KEYS
from maiaray.analysis.perfetto.events import Anchor, Events, nanoseconds
from maiaray.analysis.perfetto.scope import Scope
from maiaray.analysis.trace_reader import TraceReader

_SHOWN = (
    *("launch", "instruction", "occurrence", "start_ps", "end_ps"),
    *("cycles", "size_bytes", "peer", "file", "line"),
)


def add_chips(events: Events, trace: TraceReader, scope: Scope) -> None:
    tables = {n: scope.rows(trace, n) for n in ("operations", "instructions", "messages", "flows")}
    own = {name: dict(groups(table, "chip")) for name, table in tables.items()}
    own["arrivals"] = dict(groups(tables["messages"], "target"))
    adders = {"operations": _add_operations, "instructions": _add_engines, "flows": _add_windows}
    sent, arrived = dict[Any, Anchor](), dict[Any, Anchor]()
    for chip in sorted(scope.chips or trace.description["chips"]):
        process = f"chip {chip}"
        for name, add in adders.items():
            if chip in own[name]:
                add(events, process, own[name][chip])
        if chip in own["messages"]:
            sent |= _add_sends(events, process, own["messages"][chip])
        if chip in own["arrivals"]:
            arrived |= _add_arrivals(events, process, own["arrivals"][chip])
    for message, source in sent.items():
        if message in arrived:
            events.add_arrow("message", source, arrived[message])


def add_background(events: Events, trace: TraceReader, scope: Scope) -> None:
    rows = scope.rows(trace, "background")
    rows = rows.filter(pc.not_equal(rows["kind"], "marker"))
    tracks = [f"chip {chip} {kind}" for chip, kind in _tuples(rows, ("chip", "kind"))]
    details = rows.select(["rank", "node", "peer", "size_bytes", "start_ps", "end_ps"])
    events.add_slices("background", tracks, rows["name"].to_pylist(), *period_ns(rows), details)


def groups(table: pa.Table, column: str) -> Iterator[tuple[Any, pa.Table]]:
    table, first = table.sort_by(column), 0
    for each in pc.value_counts(table[column]).to_pylist():
        yield each["values"], table.slice(first, each["counts"])
        first += each["counts"]


def period_ns(rows: pa.Table) -> tuple[Integers, Integers]:
    return nanoseconds(rows["start_ps"]), nanoseconds(rows["end_ps"])


def _add_operations(events: Events, process: str, rows: pa.Table) -> None:
    names, period = rows["operation"].to_pylist(), period_ns(rows)
    details = rows.drop_columns(["chip", "operation"])
    events.add_slices(process, ["operations"] * len(rows), names, *period, details)
    for way in ("read", "written"):
        _add_rate(events, process, f"HBM bytes/s {way}", *period, rows[f"hbm_{way}_bytes"])


def _add_engines(events: Events, process: str, rows: pa.Table) -> None:
    # Instructions that only wait or signal would otherwise push the work into further lanes.
    tracks = [
        f"{level}{f' {unit}' * (level != 'device')} {queue}{' sync' * (opcode == 'sync')}"
        for level, unit, queue, opcode in _tuples(rows, ("level", "unit", "queue", "opcode"))
    ]
    names = [f"{label}: {opcode}" for label, opcode in _tuples(rows, ("operation", "opcode"))]
    anchors = events.add_slices(process, tracks, names, *period_ns(rows), rows.select(_SHOWN))
    by_id = dict(zip(_tuples(rows, ("launch", "instruction")), anchors, strict=True))
    for signaller, target in zip(_tuples(rows, ("launch", "released_by")), anchors, strict=True):
        if signaller in by_id:
            events.add_arrow("signal", by_id[signaller], target)


def _add_sends(events: Events, process: str, rows: pa.Table) -> dict[Any, Anchor]:
    names = [f"{label} to chip {chip}" for label, chip in _tuples(rows, ("operation", "target"))]
    tracks, details = ["messages sent"] * len(rows), rows.drop_columns(["chip", "operation"])
    # Perfetto draws an arrow from its slice's end, so one that took in the ack would point back.
    period = nanoseconds(rows["start_ps"]), nanoseconds(rows["delivered_ps"])
    anchors = events.add_slices(process, tracks, names, *period, details)
    _add_traffic(events, process, "sent", rows)
    return _by_message(rows, anchors)


def _add_arrivals(events: Events, process: str, rows: pa.Table) -> dict[Any, Anchor]:
    names = [f"{label} from chip {chip}" for label, chip in _tuples(rows, ("operation", "chip"))]
    tracks, times_ns = ["messages delivered"] * len(rows), nanoseconds(rows["delivered_ps"])
    details = rows.select(["channel", "sequence", "size_bytes", "delivered_ps"])
    anchors = events.add_slices(process, tracks, names, times_ns, times_ns, details)
    _add_traffic(events, process, "received", rows)
    return _by_message(rows, anchors)


def _by_message(rows: pa.Table, anchors: list[Anchor]) -> dict[Any, Anchor]:
    return dict(zip(_tuples(rows, KEYS["messages"]), anchors, strict=True))


def _add_traffic(events: Events, process: str, way: str, messages: pa.Table) -> None:
    rows = messages.filter(pc.not_equal(messages["chip"], messages["target"]))
    ready_ns = nanoseconds(pc.max_element_wise(rows["start_ps"], rows["addressed_ps"]))
    delivered_ns = nanoseconds(rows["delivered_ps"])
    _add_rate(events, process, f"link bytes/s {way}", ready_ns, delivered_ns, rows["size_bytes"])


def _add_rate(
    events: Events, process: str, name: str, starts_ns: Integers, ends_ns: Integers, sizes: Any
) -> None:
    """Each size is spread evenly over its period, since the trace has nothing finer."""
    ends_ns = np.maximum(ends_ns, starts_ns + 1)
    rates = np.rint(integers(sizes) * 1e9 / (ends_ns - starts_ns)).astype(np.int64)
    times_ns, changes = np.r_[starts_ns, ends_ns], np.r_[rates, -rates]
    order = np.argsort(times_ns)
    if rates.any():
        events.add_counter(process, name, times_ns[order], np.cumsum(changes[order]))


def _add_windows(events: Events, process: str, rows: pa.Table) -> None:
    rows = rows.filter(pc.is_valid(rows["window_bytes"]))
    names = [
        f"window to chip {target}, {'switched' if switched else 'direct'}, priority {priority}"
        for target, switched, priority in _tuples(rows, ("target", "switched", "priority"))
    ]
    for name, flow in groups(rows.append_column("name", pa.array(names, pa.string())), "name"):
        events.add_counter(
            process, name, nanoseconds(flow["time_ps"]), integers(flow["window_bytes"])
        )


def _tuples(rows: pa.Table, columns: Sequence[str]) -> Iterator[tuple[Any, ...]]:
    return zip(*(rows[name].to_pylist() for name in columns), strict=True)
