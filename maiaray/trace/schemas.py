"""The Arrow schemas of a run's folder. docs/traces.md explains each column."""

import pyarrow as pa

FORMAT_VERSION = 1

_KINDS = {
    pa.string(): (
        *("operation", "level", "queue", "opcode", "file", "buffer", "memory"),
        *("link", "from_node", "to_node", "kind"),
    ),
    pa.int32(): (
        *("chip", "launch", "occurrence", "unit", "row", "line", "target", "channel"),
        *("priority", "width", "position", "layer", "choice", "expert"),
    ),
    pa.bool_(): ("written", "switched", "marked"),
    pa.float64(): ("utilisation", "mean_queued_bytes"),
}


def _schema(*names: str, leading: tuple[str, ...] = ("chip", "launch")) -> pa.Schema:
    kinds = {name: kind for kind, theirs in _KINDS.items() for name in theirs}
    return pa.schema(
        [(name, kinds.get(name, pa.int64())) for name in (*leading, *names)],
        metadata={"maiaray.format": str(FORMAT_VERSION)},
    )


SCHEMAS = {
    "operations": _schema(
        *("operation", "occurrence", "start_ps", "computing_ps", "end_ps", "instructions"),
        *("tensor_cycles", "vector_cycles", "hbm_read_bytes", "hbm_written_bytes"),
    ),
    "instructions": _schema(
        *("instruction", "level", "unit", "queue", "opcode", "operation", "occurrence"),
        *("issued_ps", "start_ps", "end_ps", "cycles", "size_bytes", "released_by"),
        *("row", "file", "line"),
    ),
    "operands": _schema(
        *("instruction", "buffer", "memory", "unit", "written"),
        *("offset_bytes", "span_bytes", "size_bytes"),
    ),
    "messages": _schema(
        *("target", "channel", "sequence", "instruction", "operation", "occurrence"),
        *("size_bytes", "packets", "retransmits"),
        *("start_ps", "addressed_ps", "delivered_ps", "end_ps"),
    ),
    "flows": _schema(
        *("target", "priority", "switched", "time_ps"),
        *("window_bytes", "in_flight_bytes", "round_trip_ps"),
    ),
    "packets": _schema(
        *("target", "link", "kind", "channel", "sequence", "first", "packets", "size_bytes"),
        *("priority", "entropy", "marked", "sent_ps", "arrived_ps"),
    ),
    "routing": _schema(*("sequence", "position", "layer", "choice", "expert"), leading=("launch",)),
    "links": _schema(
        *("width", "bytes_per_s", "utilisation", "packets", "sent_bytes", "received_bytes"),
        *("lost_packets", "lost_bytes", "drops", "marks", "pauses", "paused_ps"),
        *("most_queued_bytes", "mean_queued_bytes"),
        leading=("link", "from_node", "to_node"),
    ),
}
